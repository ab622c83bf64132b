"""The buffers of vLLM's custom and symmetric-memory all-reduces, made on every rank or on none."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from cuda.bindings import runtime

from vllm_overlay.comm.vote import SetUp, Vote
from vllm_overlay.integration import gates
from vllm_overlay.kernels.status import checked


def over_ipc(ops: Any, group: dist.ProcessGroup, *sizes: int) -> list[list[int]] | None:
    """For each size, every rank's buffer. `ops` is vLLM's, and the caller frees this rank's through it."""

    def share(size: int, set_up: SetUp) -> list[int]:
        with set_up.step("allocate GPU memory"):
            own, handle = ops.allocate_shared_buffer_and_handle(size)
            set_up.owned.callback(ops.free_shared_buffer, own)
            handles = set_up.gather(handle)
        with set_up.step("open its peers' GPU memory"):
            pointers = []
            for rank, handle in enumerate(handles):
                pointers.append(own if rank == set_up.rank else ops.open_mem_handle(handle))
                if rank != set_up.rank:
                    set_up.borrowed.callback(checked, runtime.cudaIpcCloseMemHandle, pointers[-1])
        return pointers

    return Vote(group).set_up(
        "vLLM's custom all-reduce", lambda set_up: [share(size, set_up) for size in sizes]
    )


def symmetric(
    library: Any, group: dist.ProcessGroup, count: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, Any]:
    """A tensor and its handle, with multicast. Otherwise all ranks raise RuntimeError, which vLLM expects."""
    if not gates.multicast():
        raise RuntimeError("The group has no NVLink multicast.")
    build = partial(_rendezvous, library, group, count, dtype, device)
    if made := Vote(group).set_up("symmetric memory", build):
        return made
    raise RuntimeError("It failed on one rank or more.")


def _rendezvous(
    library: Any,
    group: dist.ProcessGroup,
    count: int,
    dtype: torch.dtype,
    device: torch.device,
    set_up: SetUp,
) -> tuple[torch.Tensor, Any]:
    with set_up.step("allocate symmetric memory"):
        tensor = library.empty(count, dtype=dtype, device=device)
    with set_up.step("map its peers' symmetric memory"):
        handle = library.rendezvous(tensor, group.group_name)
        if not handle.multicast_ptr:
            raise RuntimeError("torch gave it no multicast address")
    return tensor, handle
