"""The all-reduce of large tensors between two ranks, by csrc/packed_pair.cu."""

from collections.abc import Iterable
from ctypes import c_uint64
from functools import partial

import torch

from vllm_overlay.collectives.algorithms import pipelined
from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.runtime.layout import PAYLOAD, TILE_BYTES, Job, KernelSpec, fields, inbox_room
from vllm_overlay.collectives.runtime.mailboxes import Mailboxes
from vllm_overlay.utils.sizes import cdiv

NAME = "packed one-shot"
RANKS = 2
CHANNELS = 10
"""Of a warp group. Each takes a warp group's slots."""
FEWEST_BLOCKS = 8
"""Worth timing: fewer cannot hold the warp groups."""
_WARP_GROUPS = 64
"""What a grid aims at. Each has 1 KiB of reads in flight; more lengthen the first and last turn."""


class PackedPair(Job):
    _fields_ = fields(c_uint64, "input output tiles")


KERNEL = KernelSpec("packed_pair", "packed_pair", PackedPair)


def algorithms(mailboxes: Mailboxes, grids: Iterable[int] = pipelined.GRIDS) -> list[Algorithm]:
    """One Transfer for each grid. Only bf16 is packed."""

    def transfer(grid: int, dtype: torch.dtype, source: int, _: int, result: int, piece: int) -> None:
        tiles = RANKS * piece // TILE_BYTES
        warp_groups = min(cdiv(_WARP_GROUPS, grid), pipelined.WARPS // RANKS)
        most = mailboxes.launcher.max_row_blocks(warp_groups)
        blocks = min(grid, most, cdiv(tiles, warp_groups * RANKS * PAYLOAD))
        assert blocks * warp_groups * CHANNELS <= inbox_room(RANKS)
        job = PackedPair((0, 0), source, result, tiles)
        mailboxes.launch(KERNEL, dtype, job, tiles, blocks, warp_groups)

    return [
        Algorithm(NAME, partial(transfer, grid), grid, narrow_wire=True, for_large_tensors=True)
        for grid in grids
    ]
