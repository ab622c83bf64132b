"""All that a check may look at: the machine, the command line and the variables."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_overlay import settings
from vllm_overlay.errors import OverlayError
from vllm_overlay.machine import visible
from vllm_overlay.machine.model import Gpu, Machine
from vllm_overlay.plan.decide import Plan, PlanOptions, make_plan
from vllm_overlay.preflight.arguments import ServeArguments, with_flags
from vllm_overlay.preflight.change import Change
from vllm_overlay.preflight.installed import InstalledVllm
from vllm_overlay.preflight.model.files import Files, Source, Unreachable, read_files, why_unread
from vllm_overlay.preflight.model.model import ModelFacts
from vllm_overlay.sharding.decide import decide
from vllm_overlay.sharding.layout import Layout
from vllm_overlay.sharding.padding import Padding, Refusal
from vllm_overlay.utils.sizes import cdiv

_SECONDS, _SECONDS_AT_START = 1.2, 5.0
"""For the hub to answer. `doctor` has two seconds in all."""


@dataclass(frozen=True)
class CheckContext:
    """What every check is given."""

    machine: Machine
    environ: Mapping[str, str]
    vllm: InstalledVllm
    given: ServeArguments | None = None
    """Without a command line, the checks suppose one tensor-parallel group of every visible GPU."""
    pasted: bool = False
    starting: bool = False
    trying: bool = False
    """Whether this is the trial of a fix, in which nobody reads the findings' own fixes."""

    @cached_property
    def arguments(self) -> ServeArguments:
        return self.given or ServeArguments(tensor_parallel_size=len(self.visible or [0]))

    def changed(self, change: Change) -> "CheckContext":
        """What `doctor` would be given after this change to the command. The config is not read again."""
        environ = {name: to for name, to in {**self.environ, **change.variables}.items() if to is not None}
        given = with_flags(self.arguments, change.words, change.left_out) if change.flags else self.given
        changed = replace(self, environ=environ, given=given, trying=True)
        vars(changed)["files"] = self.files
        if self.model and self.model.is_alike_under(changed.arguments):
            vars(changed)["model"] = self.model
        return changed

    @cached_property
    def files(self) -> Files | Unreachable | None:
        """The model's config, or why it cannot be read. None where there is none to read."""
        given = self.arguments
        name = given.hf_config_path or given.model
        if not name or why_unread(name, given.config_format, self.environ):
            return None
        # A start on one GPU has too little to gain to wait for the hub.
        seconds = _SECONDS_AT_START * (given.world > 1) if self.starting else _SECONDS
        token = given.hf_token or self.environ.get("HF_TOKEN")
        try:
            return read_files(Source(name, given.revision, given.config_format, token, seconds))
        except Unreachable as why:
            return why

    @cached_property
    def model(self) -> ModelFacts | None:
        # A speculator's config is the draft's, and names the real model.
        if not isinstance(self.files, Files) or "speculators_config" in self.files.config:
            return None
        return ModelFacts(self.files, self.arguments)

    @cached_property
    def padding(self) -> Padding | Refusal | None:
        """What padding would do for the model at these sizes. None where stock vLLM is left to it."""
        capability = self.local.gpus[0].compute_capability if self.local.gpus else None
        layout = Layout.from_flags(vars(self.arguments), capability)
        return decide(self.model.config, layout) if self.model else None

    @property
    def reshapes(self) -> bool:
        """Whether the server may pad a model, or split its layers by memory."""
        return self.settings.padding == "auto"

    @cached_property
    def settings(self) -> settings.Settings:
        """The overlay's settings, without the values that are refused: those are findings."""
        good = {}
        for name in settings.NAMES & self.environ.keys():
            with contextlib.suppress(OverlayError):
                settings.read_settings({name: self.environ[name]})
                good[name] = self.environ[name]
        return settings.read_settings(good)

    @property
    def on_cpu(self) -> bool:
        """Whether the server will run on the CPU. A report of GPUs never does, whatever its reader has."""
        asked = self.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu"
        return asked and not (self.pasted and self.machine.gpus)

    @cached_property
    def visible(self) -> list[int] | None:
        """The positions that the ranks take, in order. None where that is unknown."""
        positions = None if self.on_cpu else visible.visible_positions(self.machine, self.environ)
        if not (positions and self.given and self.given.device_ids) or self.given.placed_elsewhere:
            return positions
        words = [word.strip() for word in self.given.device_ids.split(",")]
        if all(re.fullmatch("[0-9]{1,9}", word) for word in words):
            return [positions[int(word)] for word in words if int(word) < len(positions)]
        return visible.visible_positions(self.machine, {visible.VARIABLE: self.given.device_ids})

    @cached_property
    def local(self) -> Machine:
        """The GPUs of this host's ranks."""
        return self.machine.select((self.visible or [])[: self.arguments.local_ranks])

    @cached_property
    def capabilities(self) -> list[int]:
        """Those of `local` that are known, each once and in the ranks' order: 86 for 8.6."""
        known = filter(None, (gpu.compute_capability for gpu in self.local.gpus))
        return [10 * major + minor for major, minor in dict.fromkeys(known)]

    def cards(self, capability: int) -> list[Gpu]:
        return [gpu for gpu in self.local.gpus if gpu.compute_capability == divmod(capability, 10)]

    @cached_property
    def groups(self) -> list[Machine]:
        """This host's part of each tensor-parallel group of two GPUs or more."""
        size, count = self.arguments.tensor_parallel_size, len(self.local.gpus)
        groups = [self.local.select(range(at, min(at + size, count))) for at in range(0, count, size)]
        return [group for group in groups if len(group.gpus) > 1]

    @property
    def group_hosts(self) -> int:
        """How many hosts one tensor-parallel group spans."""
        here = self.arguments.local_ranks
        if self.arguments.placed_elsewhere and self.visible:
            here = len(self.visible)
        return cdiv(self.arguments.tensor_parallel_size, here) if here else 1

    @property
    def numbering_is_sure(self) -> bool:
        """Whether CUDA numbers the GPUs as nvidia-smi does. By default it puts the fastest first."""
        alike = len({gpu.name for gpu in self.machine.gpus}) == 1
        by_uuid = self.environ.get(visible.VARIABLE, "").lstrip().startswith(("GPU-", "MIG-"))
        return alike or by_uuid or self.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"

    def will_use(self, count: int) -> bool:
        """Whether a fault of this many GPUs of `local` is sure to hit the server."""
        if count == len(self.machine.gpus):
            return not self.arguments.placed_elsewhere
        if self.given is None:
            return count == len(self.local.gpus) and self.numbering_is_sure
        uses_all = len(self.local.gpus) == len(self.machine.gpus)
        return (uses_all or self.numbering_is_sure) and not self.given.placed_elsewhere

    @cached_property
    def plan(self) -> Plan | None:
        """The first group's plan. None where its GPUs are unknown, or are not all there."""
        size = self.arguments.tensor_parallel_size
        gpus = self.local.gpus[:size]
        if not gpus or (len(gpus) < size and self.group_hosts == 1):
            return None
        return self.plan_for(self.local.select(range(len(gpus))))

    def plan_for(self, group: Machine) -> Plan:
        return make_plan(group, self.options)

    @cached_property
    def options(self) -> PlanOptions:
        """The options that one tensor-parallel group is planned with."""
        given = self.arguments
        size, allreduce = given.tensor_parallel_size, self.settings.allreduce
        return PlanOptions.read(
            size, allreduce, self.environ, given, given.enable_sleep_mode, self.group_hosts
        )
