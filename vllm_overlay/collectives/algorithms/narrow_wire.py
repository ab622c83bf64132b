"""The all-reduce of large tensors in fewer bytes, by csrc/narrow_wire.cu."""

from ctypes import c_uint32, c_uint64
from dataclasses import replace
from functools import partial

import torch

from vllm_overlay.collectives import reference
from vllm_overlay.collectives.algorithms import pipelined
from vllm_overlay.collectives.algorithms.algorithm import LARGE_BYTES, Algorithm
from vllm_overlay.collectives.runtime.launcher import FORMATS
from vllm_overlay.collectives.runtime.layout import TILE_BYTES, VECTOR_BYTES, Job, KernelSpec, fields
from vllm_overlay.collectives.runtime.mailboxes import Mailboxes
from vllm_overlay.distributed.host_memory import HostMemory

_HEADER_BYTES = 2


class NarrowWire(Job):
    _fields_ = (*fields(c_uint64, "staging input output part piece"), ("width", c_uint32))


PACKED = KernelSpec("packed", "narrow_wire", NarrowWire, formats=("bfloat16",))
INT8 = KernelSpec("int8", "narrow_wire", NarrowWire, formats=("bfloat16", "float16"))


def algorithms(
    kernel: KernelSpec,
    mailboxes: Mailboxes,
    staging: HostMemory,
    grids: tuple[int, ...] = pipelined.GRIDS,
    chunk: int | None = None,
) -> list[Algorithm]:
    """One Transfer for each grid. A number format that `kernel` does not take goes by the pipelined one."""
    part, room = staging.part_bytes // VECTOR_BYTES, staging.part_bytes // (TILE_BYTES + _HEADER_BYTES)

    def transfer(plain: Algorithm, dtype: torch.dtype, source: int, _: int, result: int, piece: int) -> None:
        if FORMATS[dtype] not in kernel.formats:
            plain.run(dtype, source, 0, result, piece)
            return
        tiles = piece // TILE_BYTES
        blocks, warp_groups, width = pipelined.shape(
            mailboxes, plain.setting, tiles, room, chunk and chunk // TILE_BYTES
        )
        assert width * _HEADER_BYTES % VECTOR_BYTES == 0
        job = NarrowWire((0, 0), staging.device_addresses[0], source, result, part, tiles, width)
        mailboxes.launch(kernel, dtype, job, tiles, blocks, warp_groups)

    found = [
        replace(plain, name=kernel.name, run=partial(transfer, plain), narrow_wire=True)
        for plain in pipelined.algorithms(mailboxes, staging, grids, chunk)
    ]
    if kernel is PACKED:
        return found
    return [
        replace(each, sums_in_rank_order=False, count_wrong=_count_wrong, min_bytes=LARGE_BYTES)
        for each in found
    ]


def _count_wrong(_: int, parts: list[torch.Tensor], result: torch.Tensor) -> int:
    return reference.count_differences(result, reference.all_reduce_in_int8(parts))
