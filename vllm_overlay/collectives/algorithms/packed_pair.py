"""The all-reduce of large bf16 tensors between two ranks, by csrc/packed_pair.cu."""

from collections.abc import Iterable
from ctypes import c_uint64
from dataclasses import replace
from functools import partial

import torch

from vllm_overlay.collectives.algorithms import pipelined
from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.runtime.layout import (
    MAX_WARP_GROUPS,
    PAYLOAD,
    TILE_BYTES,
    Job,
    KernelSpec,
    fields,
)
from vllm_overlay.collectives.runtime.mailboxes import Mailboxes
from vllm_overlay.distributed.host_memory import HostMemory
from vllm_overlay.utils.sizes import cdiv

NAME = "packed one-shot"
RANKS = 2
CHANNELS = 8
"""Of a block. Each takes a warp group's slots."""
TILES = PAYLOAD - 1
"""Of a warp, in a turn."""
FEWEST_BLOCKS = 16
"""Worth timing. A block has only 3 or 4 KiB on their way."""


class PackedPair(Job):
    _fields_ = fields(c_uint64, "input output tiles")


KERNEL = KernelSpec("packed_pair", "packed_pair", PackedPair, formats=("bfloat16",))


def algorithms(mailboxes: Mailboxes, staging: HostMemory, grids: Iterable[int]) -> list[Algorithm]:
    """One Transfer for each grid. Other number formats go by the pipelined one, through `staging`."""
    # Its threads have twice the registers that `max_blocks` counts on.
    most = min(mailboxes.max_blocks // 2, MAX_WARP_GROUPS // CHANNELS)

    def transfer(plain: Algorithm, dtype: torch.dtype, source: int, _: int, result: int, piece: int) -> None:
        if dtype != torch.bfloat16:
            plain.run(dtype, source, 0, result, piece)
            return
        tiles = RANKS * piece // TILE_BYTES
        blocks = min(plain.setting, most, cdiv(tiles, RANKS * TILES))
        mailboxes.launch(KERNEL, dtype, PackedPair((0, 0), source, result, tiles), tiles, blocks)

    return [
        replace(plain, name=NAME, run=partial(transfer, plain), narrow_wire=True)
        for plain in pipelined.algorithms(mailboxes, staging, tuple(grids))
    ]
