"""Runs one check on several real processes, with real GPUs or with emulated ones."""

import logging
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from tests.support.fake_cuda import FakeCuda
from vllm_overlay.bench.ranks import gpu_share, run_ranks
from vllm_overlay.comm.control import Control
from vllm_overlay.comm.host_memory import share_host_memory
from vllm_overlay.comm.mailboxes import Mailboxes
from vllm_overlay.comm.peer_memory import share_peer_memory
from vllm_overlay.comm.vote import Vote
from vllm_overlay.kernels.layout import inbox_bytes


@dataclass(frozen=True)
class Rig:
    emulator: Path | None = None
    real_ranks: range = range(0)
    """The ranks that get a real GPU. The others get the emulator."""
    mps: dict = field(default_factory=dict)

    def run(self, check, ranks, *arguments, timeout=300):
        """Calls check(Rank, *arguments) on every rank, and returns their results."""
        gpus = torch.cuda.device_count() if self.real_ranks else ranks
        environ = self.mps | gpu_share(ranks, gpus) if ranks > gpus else {}
        return run_ranks(partial(_start, self, gpus, check, arguments), ranks, environ, timeout)


class Rank:
    def __init__(self, rig, gpus, group):
        self.group, self.number, self.size = group, group.rank(), group.size()
        self.vote = Vote(group)
        self.small = rig.emulator is not None
        """Whether to keep to cases that the emulator can finish."""
        self.log = []
        handler = logging.Handler()
        handler.emit = lambda record: self.log.append(record.getMessage())
        logging.getLogger("vllm.overlay").addHandler(handler)
        torch.set_num_threads(1)
        if self.number in rig.real_ranks:
            self.device, self.fake = torch.device("cuda", self.number % gpus), None
            torch.cuda.set_device(self.device)
            torch.zeros(1, device=self.device)
        else:
            self.device, self.fake = torch.device("cpu"), FakeCuda(self.number, rig.emulator).install()

    def mailboxes(self, memory="host", deadline=60.0):
        def build(set_up):
            control = Control(set_up, range(self.size), deadline)
            size = inbox_bytes(self.size)
            if memory == "host":
                inboxes = share_host_memory(set_up, size).device_addresses
            else:
                inboxes = share_peer_memory(set_up, bytes(size))
            return Mailboxes(set_up, self.device, inboxes, control, qk_norm=True)

        mailboxes = self.vote.set_up(f"{memory} mailboxes", build)
        assert mailboxes, self.vote.failures
        return mailboxes


def _start(rig, gpus, check, arguments, group):
    rank = Rank(rig, gpus, group)
    with closing(rank.vote):
        return check(rank, *arguments)
