"""The all-reduce of large tensors in fewer bytes, by csrc/narrow_wire.cu."""

from collections.abc import Callable
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass, replace
from functools import cached_property, partial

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


@dataclass(frozen=True)
class Wire:
    """A format in which large tensors cross the link."""

    name: str
    """Its kernel's. A lossy one runs only where VLLM_OVERLAY_WIRE says this."""
    formats: tuple[str, ...]
    lossy_sum: Callable[[list[torch.Tensor]], torch.Tensor] | None = None
    """The CPU's reference for a lossy wire. The others give the exact sum's bits."""

    @cached_property
    def kernel(self) -> KernelSpec:
        return KernelSpec(self.name, "narrow_wire", NarrowWire, formats=self.formats)


PACKED = Wire("packed", ("bfloat16",))
INT8 = Wire("int8", ("bfloat16", "float16"), reference.all_reduce_in_int8)
WIRES = (PACKED, INT8)


def make_unpackable(numbers: torch.Tensor) -> None:
    """Gives every tile of these bf16 an outlier, beside which the other exponents do not fit."""
    numbers.view(-1)[:: TILE_BYTES // numbers.itemsize] = 2.0**30


def algorithms(
    wire: Wire,
    mailboxes: Mailboxes,
    staging: HostMemory,
    grids: tuple[int, ...] = pipelined.GRIDS,
    chunk: int | None = None,
) -> list[Algorithm]:
    """One Transfer for each grid. A number format that `wire` does not take goes by the pipelined one."""
    part, room = staging.part_bytes // VECTOR_BYTES, staging.part_bytes // (TILE_BYTES + _HEADER_BYTES)

    def transfer(plain: Algorithm, dtype: torch.dtype, source: int, _: int, result: int, piece: int) -> None:
        if FORMATS[dtype] not in wire.formats:
            plain.run(dtype, source, 0, result, piece)
            return
        tiles = piece // TILE_BYTES
        blocks, warp_groups, width = pipelined.shape(
            mailboxes, plain.setting, tiles, room, chunk and chunk // TILE_BYTES
        )
        assert width * _HEADER_BYTES % VECTOR_BYTES == 0
        job = NarrowWire((0, 0), staging.device_addresses[0], source, result, part, tiles, width)
        mailboxes.launch(wire.kernel, dtype, job, tiles, blocks, warp_groups)

    found = [
        replace(plain, name=wire.name, run=partial(transfer, plain), narrow_wire=True)
        for plain in pipelined.algorithms(mailboxes, staging, grids, chunk)
    ]
    if not (lossy_sum := wire.lossy_sum):
        return found

    def count_wrong(_: int, parts: list[torch.Tensor], result: torch.Tensor) -> int:
        return reference.count_differences(result, lossy_sum(parts))

    return [
        replace(each, sums_in_rank_order=False, count_wrong=count_wrong, min_bytes=LARGE_BYTES)
        for each in found
    ]
