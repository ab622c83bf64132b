"""Sets up vLLM's own fast paths for a tensor-parallel group, each on every rank or on none."""

import os
from functools import partial
from typing import Any

import torch.distributed as dist

from vllm_overlay.comm.device import architecture
from vllm_overlay.comm.multicast import multicast_works
from vllm_overlay.comm.vote import Vote
from vllm_overlay.integration.flashinfer_workspace import Workspaces
from vllm_overlay.plan.decide import Plan


class UpstreamPaths:
    """Made before the group's NCCL communicator."""

    def __init__(self, plan: Plan, communicator: Any) -> None:
        self._group, self._device = communicator.cpu_group, communicator.device
        self._vote = Vote(self._group)
        self.multicast = plan.peer_memory and self._check_multicast(plan.one_host)
        # FlashInfer's kernels cross hosts only from Blackwell on.
        mnnvl = self.multicast and (plan.one_host or architecture(self._device) >= 100)
        self.flashinfer = Workspaces(self._group, mnnvl, plan.unicast_fusion)

    def compile_factors(self) -> dict[str, object]:
        """A graph with fused all-reduces asserts that their workspace exists."""
        return {"multicast": self.multicast, "flashinfer": list(self.flashinfer.backends)}

    def _check_multicast(self, one_host: bool) -> bool:
        check = partial(multicast_works, self._device, one_host)
        works = self._vote.set_up("NVLink multicast", check)
        # NCCL would fail at the same call. Ranks that it joins must not differ in this variable.
        if works is None and self._vote.size == dist.get_world_size():
            os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        return bool(works)
