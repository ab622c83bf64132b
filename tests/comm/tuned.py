"""Checks of the start-up proof and timing. Each runs on every rank."""

import os
import threading
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.comm.values import assert_sum, draw
from vllm_overlay.comm import timing
from vllm_overlay.comm.tuned import Options, TunedPath


def start(rank, rival=None, qk_norm=False):
    if rank.small:
        timing._SIZES, timing._BUDGET = (256, 2048), 600
    return rank.vote.set_up(
        "the host all-reduce", partial(TunedPath, Options(rank.device, range(8), 60, rival, qk_norm))
    )


def awkward_tensors(rank):
    """Only the last rank's tensors are misaligned or transposed, and all must still take one route."""
    path, odd = start(rank, qk_norm=True), rank.number == rank.size - 1
    assert path, rank.vote.failures
    parts = draw(0, rank.size, 35, torch.float16)
    plain = parts[rank.number].view(5, 7).to(rank.device)
    shifted = torch.cat([plain.new_zeros(1), plain.flatten()])[1:].view(5, 7)
    transposed, strided = plain.t().contiguous().t(), plain.repeat_interleave(2, dim=1)[:, ::2]
    for tensor in (shifted, transposed, strided) if odd else (plain,) * 3:
        result = path.all_reduce(tensor)
        assert result.stride() == torch.empty_like(tensor).stride(), (
            "a compiled graph relies on these strides"
        )
        assert_sum(result.flatten(), parts, tensor.stride())
    assert path.all_reduce(plain[:0]).shape == (0, 7)
    assert path.all_reduce(plain.long()) is None
    assert path.qk_norm(plain, plain[0, :3], plain[0, :2], 1e-6) is None


def against_a_rival(rank, slow_on_rank_1):
    """A rival that takes no time, or a great deal on one rank alone."""
    seconds = 0.05 if slow_on_rank_1 and rank.number == 1 else 0
    path = start(rank, lambda *_: rank.fake.enqueue(partial(time.sleep, seconds)))
    return path.table, path.all_reduce(torch.ones(8)) is not None


def with_a_failure(rank, culprit, function):
    before = _holdings()
    if rank.number == culprit and function:
        rank.fake.failures[function] = 1
    path = start(rank)
    calls = rank.fake.calls.total()
    assert start(rank) is path and rank.fake.calls.total() == calls, "the outcome was not remembered"
    dist.barrier()
    return path is not None, rank.fake.bytes_held, _holdings() == before, list(rank.log)


def _holdings():
    maps = Path("/proc/self/maps").read_text().count("memfd:vllm-overlay")
    return maps, len(os.listdir("/proc/self/fd")), threading.active_count()  # noqa: PTH208
