"""What the overlay adds to one of vLLM's communicators."""

import logging
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.v1.worker.ubatching import dbo_enabled

from vllm_overlay.collectives.algorithms import pipelined
from vllm_overlay.collectives.algorithms.algorithm import Algorithm, Run
from vllm_overlay.collectives.autotune.set_up import Options, build_communicator, nccl_baselines
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.collectives.ops import all_reduce, gather_scatter, uneven
from vllm_overlay.distributed.vote import SetUp, Vote
from vllm_overlay.overlap.hooks.steps import Overlap, splits_steps
from vllm_overlay.p2p.hooks import custom_all_reduce
from vllm_overlay.p2p.hooks.discovery import Discovery, agree_on_plan
from vllm_overlay.p2p.hooks.upstream_paths import UpstreamPaths
from vllm_overlay.p2p.lamport_workspace import LamportWorkspace
from vllm_overlay.plan.decide import Plan
from vllm_overlay.settings import read_settings
from vllm_overlay.supervision.hooks import progress
from vllm_overlay.worker import traffic

logger = logging.getLogger("vllm.overlay")

_START_UP_DEADLINE = 1800.0
"""Seconds, as for torch's own groups. One rank may read its weights or compile while another has a cache."""
_LAMPORT_RANKS, _LAMPORT_WIDTHS = (2, 4, 8), (6144, 1024)
"""At any other total widths of Q and K, vLLM's kernel leaves K unwritten."""


class Group:
    """A group's plan, and our kernels for it. The patched communicator holds this as `overlay`.

    Each collective gives None, on every rank alike, where the call is left to vLLM.
    """

    def __init__(self, kind: str, communicator: Any, discovery: Discovery | None) -> None:
        self._kind = kind
        self._config: VllmConfig | None = get_current_vllm_config_or_none()
        self._device, self._names = communicator.device, communicator.ranks
        self._device_group = communicator.device_group
        self._vote = Vote(communicator.cpu_group)
        plan = self._vote.set_up("a plan", partial(agree_on_plan, discovery, self._config, self._device))
        self.plan = plan or Plan("nccl", False, (str(self._vote.failures["a plan"]),))
        self.fell_back = plan is None or bool(discovery and not discovery.facts)
        """Whether a failure left it to NCCL, and not the machine's kind or a setting."""
        self.host: HostCommunicator | None = None

    def start(self, pynccl: Any) -> None:
        """Makes what the plan and the model need, once NCCL is there to be timed."""
        if self.plan.backend == "host":
            self._start_host_communicator(pynccl)
        if self._vote.rank == 0:
            logger.info("vllm-overlay plan for %s", self._summary())

    @property
    def all_reduce_backends(self) -> list[str]:
        """Our entry in vLLM's list of them."""
        return ["OVERLAY"] if self.host and "all_reduce" in self.host.tables else []

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return all_reduce.call(self.host, tensor) if self.host else None

    def all_gather(self, tensor: torch.Tensor, dim: int) -> torch.Tensor | None:
        return gather_scatter.all_gather(self.host, tensor, dim) if self.host else None

    def reduce_scatter(self, tensor: torch.Tensor, dim: int) -> torch.Tensor | None:
        return gather_scatter.reduce_scatter(self.host, tensor, dim) if self.host else None

    def all_gatherv(
        self, tensors: torch.Tensor | list[torch.Tensor], dim: int, sizes: list[int] | None
    ) -> torch.Tensor | list[torch.Tensor] | None:
        if not self.host or dim:
            return None
        if not isinstance(tensors, torch.Tensor):
            return uneven.all_gatherv(self.host, tensors, sizes)
        results = uneven.all_gatherv(self.host, [tensors], sizes)
        return results[0] if results else None

    def reduce_scatterv(
        self, tensor: torch.Tensor, dim: int, sizes: list[int] | None, result: torch.Tensor | None
    ) -> torch.Tensor | None:
        return uneven.reduce_scatterv(self.host, tensor, sizes, result) if self.host and not dim else None

    def close(self) -> None:
        self.host = None
        self._vote.close()

    def _summary(self) -> str:
        path = str(self.plan).removeprefix("all-reduce ")
        parts = [f"the {self._kind} group of ranks {self._names}: {path}"]
        if self.host:
            parts += [f"{name}: {table}" for name, table in self.host.tables.items()]
            parts.append(f"tested and timed in {self.host.seconds_to_start:.1f} s")
        return "; ".join(parts)

    def _start_host_communicator(self, pynccl: Any) -> None:
        name = "the host all-reduce" if self._kind == "tp" else f"our kernels in the {self._kind} group"
        self.host = self._vote.set_up(name, partial(self._build_host_communicator, pynccl))
        if self.host is None:
            self.plan = self.plan.fall_back(f"{name} could not be set up")
            self.fell_back = True
            return
        if self._config and self._config.parallel_config.use_ubatching:
            self.host.may_run = self._may_run
        self.host.abort_state.wait_for_work(progress.position)
        # What a stopped group computes would pass through other groups, unmarked, to the rank that answers.
        if self._config and not traffic.is_checked(self._kind, self._config, self._names):
            self.host.abort_state.halt_when_stopped()

    def _may_run(self, collective: str) -> bool:
        """In a step that --enable-dbo splits, only the tensor-parallel all-reduces keep to one stream."""
        if not dbo_enabled():
            return True
        return (self._kind, collective) == ("tp", "all_reduce") and dbo_enabled("all-reduce-overlap")

    def _build_host_communicator(self, pynccl: Any, set_up: SetUp) -> HostCommunicator:
        with set_up.step("work out what it will send"):
            # Rank 0's hold. Replicas may have been started with other flags, and ranks with other variables.
            self._settings, same_bits = set_up.gather((read_settings(), envs.VLLM_BATCH_INVARIANT))[0]
            split = bool(self._config and splits_steps(self._config))
            schedule = self._config.parallel_config.dbo_schedule if self._config else None
            beside_gemms = split and (self._kind, schedule) == ("tp", "all-reduce-overlap")
            # In a split step a fused norm would take its fallback, which is slower than vLLM's own code.
            fuse_norm = self._settings.fuse_norm and not split
            shapes = traffic.shapes(self._kind, self._config, set_up.size, fuse_norm)
            sizes = traffic.decode_sizes(self._kind, self._config, set_up.size)
            self._shapes, sizes, beside_gemms = set_up.gather((shapes, sizes, beside_gemms))[0]
        # Batch invariance needs one order of summing at every size, which only our kernels keep.
        baselines = {} if self.plan.forced or same_bits else nccl_baselines(pynccl, self._device_group)
        options = Options(
            self._device,
            self._names,
            _START_UP_DEADLINE,
            self._shapes,
            baselines=baselines,
            baseline_version="" if pynccl.disabled else str(pynccl.nccl_version),
            islands=self.plan.peer_islands,
            same_bits=same_bits,
            wire=self._settings.wire if self._kind == "tp" else "exact",
            grids=pipelined.NARROW_GRIDS if beside_gemms else pipelined.GRIDS,
            extra_sizes=sizes,
            extra_algorithms=self._vllms_algorithms(set_up, baselines),
        )
        return build_communicator(options, set_up)

    def _vllms_algorithms(self, set_up: SetUp, baselines: dict[str, Run]) -> dict[str, list[Algorithm]]:
        """What stock vLLM would run here beside NCCL, by collective."""
        if self._kind != "tp" or not baselines or not custom_all_reduce.is_safe(self.plan):
            return {}
        dtype, nccl = self._shapes.dtype, baselines["all_reduce"]
        build = partial(custom_all_reduce.tested_algorithm, self._device, dtype, nccl)
        custom = set_up.optional(custom_all_reduce.NAME, build)
        return {"all_reduce": [custom]} if custom else {}


class TensorParallelGroup(Group):
    """The one group for which vLLM has fast paths of its own, and on which a compiled graph depends."""

    def __init__(self, communicator: Any, discovery: Discovery | None) -> None:
        super().__init__("tp", communicator, discovery)
        self.upstream = UpstreamPaths(self.plan, discovery, communicator)
        self.lamport: LamportWorkspace | None = None
        self.overlap: Overlap | None = None

    def start(self, pynccl: Any) -> None:
        if self.plan.one_host and self.plan.peer_memory and _lamport_takes(self._config, self._vote.size):
            build = partial(LamportWorkspace, device=self._device)
            self.lamport = self._vote.set_up("vLLM's fused QK norm", build)
        super().start(pynccl)
        if self.host and self._config and self._settings.overlap == "auto":
            self.overlap = Overlap(self._config, self.host, self._shapes)

    def start_overlap(self, worker: Any) -> None:
        if self.overlap:
            self.overlap.start(self._vote, worker.get_model())

    @property
    def fuses_norm(self) -> bool:
        return self.host is not None and "add_norm" in self.host.tables

    def close(self) -> None:
        self.lamport = self.overlap = None
        super().close()

    def _summary(self) -> str:
        return f"{self._vote.size} ranks: {self.plan}" + (f": {self.host}" if self.host else "")


def _lamport_takes(config: VllmConfig | None, ranks: int) -> bool:
    return (
        traffic.qk_norm_widths(config, ranks) == _LAMPORT_WIDTHS
        and ranks in _LAMPORT_RANKS
        and hasattr(torch.ops._C, "minimax_allreduce_rms_qk")
    )
