"""All-reduce: every rank gets the sum of all ranks' tensors."""

from ctypes import c_uint32, c_uint64
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_overlay.collectives import reference
from vllm_overlay.collectives.algorithms.algorithm import Algorithm, Transfer
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.collectives.ops.collective import SELF_TESTS, Collective, Shapes, dense, one_shot, two_shots
from vllm_overlay.collectives.runtime.launcher import FORMATS
from vllm_overlay.collectives.runtime.layout import (
    MAX_DUPLEX_WARP_GROUPS,
    TILE_BYTES,
    Job,
    KernelSpec,
    fields,
)
from vllm_overlay.collectives.runtime.mailboxes import Mailboxes
from vllm_overlay.utils.sizes import cdiv


class AllReduce(Job):
    _fields_ = fields(c_uint64, "input output bytes") + fields(c_uint32, "island counterparts stagger")


ONE_SHOT, TWO_SHOT, DUPLEX, ISLANDS = (
    KernelSpec(name, "all_reduce", AllReduce) for name in ("one_shot", "two_shot", "duplex", "islands")
)


def call(host: HostCommunicator, tensor: Tensor) -> Tensor | None:
    run = host.choose("all_reduce", tensor.nbytes)
    if run is None or tensor.dtype not in FORMATS:
        return None
    source = dense(tensor)
    result = torch.empty_like(source)
    run(source, result)
    return result if source is tensor else torch.empty_like(tensor).copy_(result)


def launch(
    mailboxes: Mailboxes,
    kernel: KernelSpec,
    source: Tensor,
    result: Tensor,
    poll_delay: int = 0,
    turns: int = 1,
    ramp: int = 0,
) -> None:
    """Sums `source` over the ranks. Its size need not be a multiple of 16 bytes.

    The blocks' starts are spread over `ramp` cycles.
    """
    size, island = source.nbytes, mailboxes.island
    shares = 1 if kernel is ONE_SHOT else island.bit_count() if kernel is ISLANDS else mailboxes.size
    blocks = mailboxes.blocks_for(size, shares * turns)
    if kernel is DUPLEX:
        blocks = min(blocks, MAX_DUPLEX_WARP_GROUPS)
    tensors, stagger = (source.data_ptr(), result.data_ptr(), size), ramp // (blocks or 1)
    job = AllReduce((0, poll_delay), *tensors, island, mailboxes.counterparts, stagger)
    mailboxes.launch(kernel, source.dtype, job, size, blocks)


def _over_mailboxes(mailboxes: Mailboxes) -> list[Algorithm]:
    found = [one_shot(launch, mailboxes, ONE_SHOT), *two_shots(launch, mailboxes, TWO_SHOT)]
    if mailboxes.island:
        found.append(Algorithm("islands", partial(launch, mailboxes, ISLANDS), sums_in_rank_order=False))
    return found


def _in_pieces(mailboxes: Mailboxes, transfer: Transfer, source: Tensor, result: Tensor) -> None:
    """Sums a large tensor by `transfer`. The end that does not divide into pieces goes by one shot."""
    tiles, rest = divmod(source.nbytes, mailboxes.size * TILE_BYTES)
    if count := rest // source.element_size():
        launch(mailboxes, ONE_SHOT, source.view(-1)[-count:], result.view(-1)[-count:])
    transfer(source.dtype, source.data_ptr(), 0, result.data_ptr(), tiles * TILE_BYTES)


def _nccl(pynccl: Any, group: dist.ProcessGroup, source: Tensor, result: Tensor) -> None:
    if pynccl.disabled:
        dist.all_reduce(result.copy_(source), group=group)
    else:
        pynccl.all_reduce(source, result, stream=torch.cuda.current_stream())


ALL_REDUCE = Collective(
    "all_reduce",
    (ONE_SHOT, TWO_SHOT, DUPLEX, ISLANDS),
    _over_mailboxes,
    make_operands=lambda shapes, size, _, new: tuple(
        new(cdiv(size, shapes.dtype.itemsize)) for _ in range(2)
    ),
    count_wrong=lambda _, parts, result: reference.count_differences(result, reference.all_reduce(parts)),
    tokens_to_time=(1 / 32, 1 / 4, *(1 << power for power in range(9)), 1024, 4096),
    budget=1.0,
    self_tests=(*SELF_TESTS, (Shapes(), 60_002)),
    duplex=lambda mailboxes, source, result, turns: launch(mailboxes, DUPLEX, source, result, turns=turns),
    in_pieces=_in_pieces,
    takes_narrow_wires=True,
    nccl=_nccl,
)
