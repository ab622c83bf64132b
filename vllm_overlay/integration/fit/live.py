"""This machine, as a server with these arguments would see it."""

import os
from collections.abc import Sequence

from vllm_overlay.integration.installed import InstalledVllm
from vllm_overlay.machine.live import read_machine
from vllm_overlay.preflight.arguments import parse_arguments
from vllm_overlay.preflight.situation import Situation


def situation_here(arguments: Sequence[str]) -> Situation:
    return Situation(read_machine(), dict(os.environ), InstalledVllm(), parse_arguments(arguments))
