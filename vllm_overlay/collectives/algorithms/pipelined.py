"""The algorithm for large tensors that takes one launch, of csrc/pipelined.cu."""

import math
from ctypes import c_uint32, c_uint64
from functools import partial

import torch

from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.runtime.layout import LANES, VECTOR_BYTES, Job, KernelSpec, fields
from vllm_overlay.collectives.runtime.mailboxes import Mailboxes
from vllm_overlay.distributed.host_memory import HostMemory
from vllm_overlay.utils.sizes import cdiv

SLOTS = 2
WARPS = 16
GRIDS = (2, 4, 8, 16, 32)
NARROW_GRIDS = (2, 4, 8)
"""For calls that are timed alone but run beside a GEMM, from which each block takes a whole SM."""


class Pipelined(Job):
    _fields_ = (*fields(c_uint64, "staging pieces sums all_sums part piece"), ("width", c_uint32))


KERNEL = KernelSpec("pipelined", "pipelined", Pipelined)


def algorithms(
    mailboxes: Mailboxes, staging: HostMemory, grids: tuple[int, ...] = GRIDS, chunk: int | None = None
) -> list[Algorithm]:
    """One Transfer for each grid, whose blocks each take `chunk` bytes of every piece in a step.

    No rank uses `staging` once a call has ended on any, so the copy engines may share it.
    """

    def transfer(grid: int, dtype: torch.dtype, pieces: int, sums: int, all_sums: int, piece: int) -> None:
        part, vectors = staging.part_bytes // VECTOR_BYTES, piece // VECTOR_BYTES
        blocks, warp_groups, width = shape(mailboxes, grid, vectors, part, chunk and chunk // VECTOR_BYTES)
        job = Pipelined((0, 0), staging.device_addresses[0], pieces, sums, all_sums, part, vectors, width)
        amount = vectors * 4 + bool(pieces) * 2 + bool(all_sums)
        mailboxes.launch(KERNEL, dtype, job, amount, blocks, warp_groups)

    return [Algorithm("pipelined", partial(transfer, grid), grid, for_large_tensors=True) for grid in grids]


def shape(mailboxes: Mailboxes, grid: int, piece: int, room: int, width: int | None) -> tuple[int, int, int]:
    """A launch's blocks, their warp groups, and a chunk's width. `room` is one owner's staging.

    All sizes count what a thread moves at a time. Each step costs a barrier, and filling the pipeline costs
    about a step. So unless `width` is given, it grows with the root of a block's share, and
    shrinks with that of the ranks, who each add to a step.
    """
    lanes, warp_groups = LANES * mailboxes.size, WARPS // mailboxes.size
    grid = min(grid, mailboxes.launcher.max_row_blocks(warp_groups))
    threads, widest = lanes * warp_groups, room // (grid * SLOTS * mailboxes.size)
    if width:
        warp_groups = min(warp_groups, cdiv(width, lanes) + 1)
    else:
        passes = round(math.sqrt(piece / grid / threads / mailboxes.size))
        width = min(max(passes, 1) * threads, widest // LANES * LANES)
    assert 0 < width <= widest
    return min(grid, cdiv(piece, width)), warp_groups, width
