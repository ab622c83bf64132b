"""All-reduce, residual add and RMS norm, in one kernel."""

from ctypes import c_float, c_int, c_uint32, c_uint64
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_overlay.collectives import reference
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.collectives.ops.collective import (
    EPSILON,
    SELF_TESTS,
    Collective,
    New,
    Shapes,
    dense,
    one_shot,
    two_shots,
)
from vllm_overlay.collectives.runtime import layout
from vllm_overlay.collectives.runtime.launcher import FORMATS
from vllm_overlay.collectives.runtime.layout import VECTOR_BYTES, Job, KernelSpec, fields
from vllm_overlay.collectives.runtime.mailboxes import Mailboxes
from vllm_overlay.utils.sizes import cdiv


class AddNorm(Job):
    _fields_ = (
        *fields(c_uint64, "input residual weight normed total"),
        *fields(c_int, "rows width gemma"),
        ("epsilon", c_float),
        ("stagger", c_uint32),
    )


ALONE, ONE_SHOT, TWO_SHOT, DUPLEX = (
    KernelSpec(f"add_norm_{how}", "add_norm", AddNorm, communicates=how != "alone")
    for how in ("alone", "one_shot", "two_shot", "duplex")
)


def takes(host: HostCommunicator, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether `call` takes tensors of `dtype` with this weight. torch.compile traces it."""
    known = "add_norm" in host.tables and dtype == weight.dtype and dtype in FORMATS
    return known and bool(host.takes_rows_of(weight.numel() * weight.element_size()))


def call(
    host: HostCommunicator,
    tensor: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    gemma: bool,
) -> tuple[Tensor, Tensor] | None:
    """The RMS norm of the ranks' sum plus `residual`, and that total itself."""
    run = host.choose("add_norm", tensor.nbytes)
    if (
        run is None
        or not takes(host, weight, tensor.dtype)
        or tensor.shape[-1:] != weight.shape
        or (residual is not None and (residual.shape, residual.dtype) != (tensor.shape, tensor.dtype))
    ):
        return None
    source, residual = dense(tensor), None if residual is None else dense(residual)
    normed, total = torch.empty_like(source), torch.empty_like(source)
    run(source, residual, dense(weight), normed, total, epsilon, gemma)
    return normed, total


def launch(
    mailboxes: Mailboxes,
    kernel: KernelSpec,
    *operands: Any,
    poll_delay: int = 0,
    turns: int = 1,
    ramp: int = 0,
) -> None:
    """Takes the source, residual or None, weight, normed, total, epsilon and gemma. ALONE sums nothing."""
    *tensors, epsilon, gemma = operands
    source, weight, ranks = tensors[0], tensors[2], mailboxes.size
    rows, width = source.numel() // weight.numel(), weight.nbytes // VECTOR_BYTES
    pointers = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    warp_groups, blocks = cdiv(width, layout.LANES * ranks), rows
    if kernel is not ALONE:
        warp_groups = min(
            cdiv(width, layout.PAYLOAD * (1 if kernel is ONE_SHOT else ranks)), layout.MAX_WARPS // ranks
        )
        blocks = min(cdiv(rows, turns), mailboxes.launcher.max_row_blocks(warp_groups))
    if kernel is DUPLEX:
        blocks = min(blocks, layout.MAX_DUPLEX_WARP_GROUPS // warp_groups)
    job = AddNorm(
        (0, poll_delay), *pointers, rows, width, gemma, epsilon, ramp // (blocks * warp_groups or 1)
    )
    mailboxes.launch(kernel, source.dtype, job, source.nbytes, blocks, warp_groups)


def _unfused(
    host: HostCommunicator, source: Tensor, residual: Any, weight: Any, normed: Any, *rest: Any
) -> None:
    """Runs the all-reduce, then the norm. The sum waits in `normed`, which is read before it is written."""
    host.run_of(host.tables["all_reduce"].choose(source.nbytes))(source, normed)
    launch(host.mailboxes, ALONE, normed, residual, weight, normed, *rest)


def _operands(shapes: Shapes, size: int, _: int, new: New) -> tuple[Any, ...]:
    tokens = cdiv(size, ADD_NORM.token_bytes(shapes))
    source, residual, normed, total = (new(tokens, shapes.width) for _ in range(4))
    return source, residual, new(shapes.width), normed, total, EPSILON, shapes.gemma


def _count_wrong(rank: int, parts: Any, residuals: Any, weights: Any, *rest: Any) -> int:
    normed, total, epsilon, gemma = rest
    exact, expected = reference.add_norm(parts, residuals[rank], weights[rank], epsilon, gemma)
    wrong = reference.count_differences(total, expected)
    return wrong + reference.count_beyond_rounding(normed, exact, 1 if gemma else 2)


ADD_NORM = Collective(
    "add_norm",
    (ALONE, ONE_SHOT, TWO_SHOT, DUPLEX),
    lambda mailboxes: [one_shot(launch, mailboxes, ONE_SHOT), *two_shots(launch, mailboxes, TWO_SHOT)],
    _operands,
    _count_wrong,
    tokens_to_time=tuple(1 << power for power in range(9)),
    inputs=3,
    by_rows=True,
    self_tests=(*SELF_TESTS, *((replace(shapes, gemma=True), size) for shapes, size in SELF_TESTS)),
    duplex=lambda mailboxes, *operands, turns: launch(mailboxes, DUPLEX, *operands, turns=turns),
    unfused=_unfused,
)
