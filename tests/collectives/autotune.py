"""Checks of the self-test and timing. Each runs on every rank."""

import ctypes
import logging
import os
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests.collectives.values import assert_sum, draw
from tests.collectives.wire_quality import share_that_packs
from tests.support.fake_nvml import FakeNvml, make_machine, with_gpu
from tests.support.rigs import islands_of, shrink_start_up
from vllm_overlay.collectives import reference
from vllm_overlay.collectives.algorithms import pipelined
from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.autotune import set_up as autotune
from vllm_overlay.collectives.autotune import timing
from vllm_overlay.collectives.autotune.table import make_table
from vllm_overlay.collectives.ops import add_norm, all_reduce, gather_scatter, qk_norm
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.ops.collective import DUPLEX_TURNS, POLL_DELAYS, Collective, Shapes
from vllm_overlay.collectives.ops.registry import KERNELS
from vllm_overlay.collectives.runtime.abort_state import AbortState
from vllm_overlay.collectives.runtime.launcher import Launcher


def start(rank, baseline=None, cached=False, **more):
    if rank.small:
        shrink_start_up()
    baselines = {"all_reduce": baseline} if baseline else {}
    options = autotune.Options(
        rank.device, range(8), 60, Shapes(qk_widths=(64, 8)), baselines, cached=cached, **more
    )
    return rank.vote.set_up("the host all-reduce", partial(autotune.build_communicator, options))


def portable(table):
    """The table without its functions, which cannot leave the rank."""
    return replace(table, algorithms=tuple(replace(each, run=None) for each in table.algorithms))


def _time_models(rank, set_up, algorithms, operands_of, sizes, budget):
    """Autotune's timings of algorithms that launch no kernel."""
    launcher = Launcher(set_up, rank.device, AbortState(set_up, range(rank.size), 60), KERNELS)
    return timing.time_algorithms(set_up, launcher, algorithms, operands_of, sizes, budget)


def awkward_tensors(rank):
    """Only the last rank's tensors are misaligned or transposed, and all must still take one algorithm."""
    host, odd = start(rank), rank.number == rank.size - 1
    assert host, rank.vote.failures
    parts = draw(0, rank.size, 35, torch.float16)
    plain = parts[rank.number].view(5, 7).to(rank.device)
    shifted = torch.cat([plain.new_zeros(1), plain.flatten()])[1:].view(5, 7)
    transposed, strided = plain.t().contiguous().t(), plain.repeat_interleave(2, dim=1)[:, ::2]
    for tensor in (shifted, transposed, strided) if odd else (plain,) * 3:
        result = all_reduce.call(host, tensor)
        assert result.stride() == torch.empty_like(tensor).stride(), (
            "a compiled graph relies on these strides"
        )
        assert_sum(result.flatten(), parts, tensor.stride())
        whole = parts.view(rank.size, 5, 7)
        for dim in (0, -1):
            assert torch.equal(
                gather_scatter.all_gather(host, tensor, dim).cpu().view(torch.int16),
                torch.cat(list(whole), dim).view(torch.int16),
            )
    cubes = torch.arange(rank.size * 54.0).view(rank.size, 3, 6, 3)
    for dim in (0, 1, -1):
        scattered = gather_scatter.reduce_scatter(host, cubes[rank.number].to(rank.device), dim)
        assert torch.equal(
            scattered.cpu(), reference.all_reduce(list(cubes)).chunk(rank.size, dim)[rank.number]
        )
    assert gather_scatter.all_gather(
        host, torch.tensor([rank.number], device=rank.device), 0
    ).tolist() == list(range(rank.size))
    assert gather_scatter.reduce_scatter(host, plain, 0) is None
    assert add_norm.call(host, plain, plain, plain[0], 1e-6, False) is None
    assert all_reduce.call(host, plain[:0]).shape == (0, 7)
    assert all_reduce.call(host, plain.long()) is None
    assert qk_norm.call(host, plain, plain[0, :3], plain[0, :2], 1e-6) is None


def against_a_baseline(rank, slow_on_rank_1):
    """A baseline that takes no time, or a great deal on one rank alone."""
    milliseconds = 50 if slow_on_rank_1 and rank.number == 1 else 0
    host = start(rank, lambda *_: rank.fake.spend(milliseconds))
    return portable(host.tables["all_reduce"]), all_reduce.call(host, torch.ones(8)) is not None


def restarted(rank, cache, baseline_takes, version, link):
    """Returns the tables, and the log. `link` holds the facts of rank 1's GPU that differ."""
    os.environ["VLLM_OVERLAY_CACHE"] = str(cache / str(rank.number))
    FakeNvml(with_gpu(make_machine(2), 1, **link)).install()
    host = start(rank, lambda *_: rank.fake.spend(baseline_takes), True, baseline_version=version)
    return {name: portable(table) for name, table in host.tables.items()}, list(rank.log)


def with_a_wire(rank, options):
    """Returns the narrow wires in the race, and the log."""
    host = start(rank, **options)
    return {each.name for each in host.algorithms["all_reduce"] if each.narrow_wire}, list(rank.log)


def with_int8_winning(rank):
    def timed(options, set_up, host):
        named = {str(each): each for each in host.algorithms["all_reduce"]}
        small, int8 = named["two-shot/0"], named["int8/8"]
        return {"all_reduce": {4096: {small: 1}, 3 << 19: {small: 9, int8: 2}}}

    logging.getLogger("vllm.overlay").setLevel(logging.INFO)
    # The emulator would take minutes to check two-shot at that size.
    autotune._time, winners = timed, autotune._winners
    autotune._winners = lambda host, large: winners(host, large) if large else []
    return str(start(rank, wire="int8").tables["all_reduce"]), list(rank.log)


def with_extras(rank):
    """Returns the sizes at which an algorithm of vLLM's own was timed, and the table."""

    def in_no_time(source, result):
        rank.fake.enqueue(lambda: dist.all_reduce(result.copy_(source)))

    own = Algorithm("custom", in_no_time, sums_in_rank_order=False, max_bytes=1000)
    sizes = {"all_reduce": (2, 640, 1 << 30), "all_gather": (704,)}
    host = start(rank, extra_sizes=sizes, extra_algorithms={"all_reduce": [own]})
    timings = host.timings["all_reduce"]
    return {size: own in times for size, times in timings.items()}, str(host.tables["all_reduce"])


def on_a_link(rank, gigabytes_a_second, ranks, lead):
    """Times a model of `ranks` ranks on a link, on which NCCL moves `lead` times our bytes."""

    def modelled(name, trips, crossings, settings, **properties):
        def run(_, size):
            rank.fake.spend((3 * trips + crossings * size / gigabytes_a_second / 1000) / 1000)

        return [Algorithm(name, run, setting, **properties) for setting in settings]

    def measure(set_up):
        crossings = 2 * (ranks - 1) / ranks
        algorithms = [
            *modelled("one-shot", 1, 1.4 * (ranks - 1), POLL_DELAYS, catches_up_by=0),
            *modelled("two-shot", 2, 1.4 * crossings, POLL_DELAYS),
            *modelled("duplex", 4, 1.3 * crossings, DUPLEX_TURNS, catches_up_by=256 << 10),
            *modelled("copy engine", 20, 1.1 * crossings, (1, 2), for_large_tensors=True, many_launches=True),
            *modelled("pipelined", 6, crossings, (8, 16, 32, 64), for_large_tensors=True),
            *modelled(
                "packed", 6, crossings * 1.02, (8, 16, 32, 48), for_large_tensors=True, narrow_wire=True
            ),
            *modelled("NCCL", 4 * ranks, lead * crossings, (0,), is_fallback=True, is_baseline=True),
        ]
        sizes = [int(tokens * 10_240) for tokens in ALL_REDUCE.tokens_to_time if tokens <= 1024]
        return _time_models(
            rank, set_up, algorithms, lambda size: (torch.zeros(32), size), sizes, ALL_REDUCE.budget
        )

    return portable(make_table(rank.vote.set_up("timings", measure))), rank.fake.milliseconds / 1000


def with_data_that_do_not_pack(rank, unpackable, fallback):
    """Times 2, 8 and 24 MiB, and returns the table. Duplex takes 1 ms a MiB, and packing 0.8.

    On data that do not pack it takes `unpackable[MiB]` instead: one figure for each time that it is timed.
    """
    timed, time_calls = Counter(), timing.time_calls

    def count_timings(set_up, calls, *more, **named):
        numbers, size = next(iter(calls.values())).args
        timed[size] += share_that_packs(numbers) < 0.1
        return time_calls(set_up, calls, *more, **named)

    def modelled(name, time, **properties):
        return Algorithm(name, lambda _, size: rank.fake.spend(time(size) * (size >> 20)), **properties)

    def packed(size):
        return unpackable[size >> 20][timed[size] - 1] if timed[size] else 0.8

    def measure(set_up):
        algorithms = [
            modelled("duplex", lambda _: 1),
            modelled("packed", packed, for_large_tensors=True, narrow_wire=True),
            *([modelled("NCCL", lambda _: 1.2, is_fallback=True, is_baseline=True)] if fallback else []),
        ]
        sizes = [mib << 20 for mib in unpackable]
        return _time_models(
            rank, set_up, algorithms, lambda size: (torch.randn(3200).bfloat16(), size), sizes, 10
        )

    timing.time_calls = count_timings
    return str(make_table(rank.vote.set_up("timings", measure)))


def with_a_wide_model(rank):
    """Returns the sizes at which the all-reduce was timed, where its last count of tokens is too large."""
    shrink_start_up()
    vars(ALL_REDUCE).update(tokens_to_time=(1 / 3, 4))
    with mock.patch(f"{__name__}.shrink_start_up"):
        return sorted(start(rank).timings["all_reduce"])


def out_of_memory_while_timing(rank):
    """Returns the baseline's calls, each of which would wait for ever for a rank that had failed."""
    calls, operands = [], Collective.operands

    def allocate(collective, shapes, size, *more, **named):
        if rank.number == 1 and size == 2048:
            raise torch.OutOfMemoryError("no room")
        return operands(collective, shapes, size, *more, **named)

    Collective.operands = allocate
    assert start(rank, lambda source, _: (calls.append(source.nbytes), rank.fake.spend(50))) is None
    return calls


def on_a_clock(rank, microseconds, pause):
    """Times algorithms that take this long a call. Returns the timed sizes, and the GPU seconds spent."""
    pauses = [pause]

    def operands(size):
        time.sleep(pauses.pop() if pauses else 0)
        return ()

    def measure(set_up):
        run = partial(rank.fake.spend, microseconds / 1000)
        algorithms = [
            Algorithm("two-shot", run),
            Algorithm("two-shot", run, 600),
            Algorithm("NCCL", run, is_fallback=True),
        ]
        sizes = [64 << power for power in range(16)]
        return list(_time_models(rank, set_up, algorithms, operands, sizes, 0.1))

    return rank.vote.set_up("timings", measure), rank.fake.milliseconds / 1000


def with_islands(rank, culprit, same_bits=False):
    """Returns the all-reduce's methods, and what was logged."""
    if rank.number == culprit:
        rank.fake.failures["cudaIpcOpenMemHandle"] = 1
    host = start(rank, islands=islands_of("islands", rank.size), same_bits=same_bits)
    assert all_reduce.call(host, torch.ones(8, device=rank.device)).tolist() == [rank.size] * 8
    return {each.name for each in host.algorithms["all_reduce"]}, list(rank.log)


def with_a_wrong_duplex(rank):
    """Returns the all-reduce's methods, and what was logged."""
    right = all_reduce.launch

    def wrong(mailboxes, kernel, source, result, **settings):
        right(mailboxes, kernel, source, result, **settings)
        rank.fake.enqueue(lambda: result[-1].add_(kernel is all_reduce.DUPLEX and rank.number == 1))

    all_reduce.launch = wrong
    return {each.name for each in start(rank).algorithms["all_reduce"]}, list(rank.log)


def with_a_late_winner(rank):
    """Duplex is far behind up to 128 KiB, where all its settings tie. Returns what 512 KiB takes."""

    def spend(microseconds):
        return lambda size: rank.fake.spend(microseconds(size) / 1000)

    def measure(set_up):
        algorithms = [Algorithm("two-shot", spend(lambda size: size / 8192))]
        for each in ALL_REDUCE.duplex_algorithms(None, DUPLEX_TURNS):
            run = spend(lambda size, turns=each.setting: 40 - turns / 100 if size < 256 << 10 else 10 * turns)
            algorithms.append(replace(each, run=run))
        sizes = [8192 << power for power in range(7)]
        return _time_models(rank, set_up, algorithms, lambda size: (size,), sizes, 1)

    return str(make_table(rank.vote.set_up("timings", measure)).choose(512 << 10))


def with_lost_peer_stores(rank):
    """Rank 1 opens memory that nobody reads, as where a driver claims peer access and drops the writes."""
    if rank.number == 1:
        rank.fake.cudaIpcOpenMemHandle = lambda *_: rank.fake.cudaMalloc(2 << 20)
        rank.fake.cudaIpcCloseMemHandle = rank.fake.cudaFree
    return with_islands(rank, None)


def with_a_wrong_winner(rank, winner):
    """`winner` is timed fastest, and rank 1 gets wrong sums at its setting alone. Returns the table."""
    small, large = all_reduce.launch, pipelined.algorithms

    def wrong_small(mailboxes, kernel, source, result, poll_delay=0, **grid):
        small(mailboxes, kernel, source, result, poll_delay, **grid)
        rank.fake.enqueue(lambda: result[-1].add_(poll_delay == 600))

    def wrong_transfer(right, dtype, pieces, sums, all_sums, piece):
        right(dtype, pieces, sums, all_sums, piece)
        rank.fake.enqueue(lambda: ctypes.memset(all_sums, 0x7F, 2))

    def wrong_large(*arguments):
        return [
            replace(each, run=partial(wrong_transfer, each.run)) if each.setting == 32 else each
            for each in large(*arguments)
        ]

    def timed(options, set_up, host):
        named = {str(each): each for each in host.algorithms["all_reduce"]}
        return {"all_reduce": {4096: {named[winner]: 1, named["two-shot/0"]: 2}}}

    if rank.number == 1:
        all_reduce.launch, pipelined.algorithms = wrong_small, wrong_large
    shrink_start_up()
    autotune.POLL_DELAYS, autotune._time = (0, 600), timed
    options = autotune.Options(rank.device, range(2), 60, cached=False)
    host = rank.vote.set_up("the host all-reduce", partial(autotune.build_communicator, options))
    if host:
        left_for_overlap = any(each.for_large_tensors for each in host.algorithms["all_reduce"])
        assert left_for_overlap == (winner == "pipelined/8")
    return host and tuple(map(str, host.tables["all_reduce"].algorithms)), list(rank.log)


def without_a_cache(rank, file):
    os.environ["VLLM_OVERLAY_CACHE"] = str(file)
    return start(rank, cached=True) is not None, [line for line in rank.log if "timings" in line]


def with_a_failure(rank, culprit, function):
    before = _holdings()
    if rank.number == culprit and function:
        rank.fake.failures[function] = 1
    host = start(rank)
    calls = rank.fake.calls.total()
    assert start(rank) is host and rank.fake.calls.total() == calls, "the outcome was not remembered"
    dist.barrier()
    return host is not None, rank.fake.bytes_held, _holdings() == before, list(rank.log)


def _holdings():
    maps = Path("/proc/self/maps").read_text().count("memfd:vllm-overlay")
    return maps, len(os.listdir("/proc/self/fd")), threading.active_count()  # noqa: PTH208


def unfused_norm_on_a_detour(rank):
    """Returns the operands of each detoured call, and the launches that followed other streams."""
    host, detoured = start(rank), []
    [unfused] = [each for each in host.algorithms["add_norm"] if each.composite]
    host.tables["add_norm"] = make_table({1: {unfused: 1}})
    rows, launcher = torch.ones(2, 256, dtype=torch.bfloat16), host.mailboxes.launcher

    def detour(run):
        return lambda *operands: (detoured.append(len(operands)), run(*operands))

    with host.detoured(detour, None), mock.patch.object(launcher, "stream", wraps=launcher.stream) as ordered:
        normed, total = add_norm.call(host, rows, rows, rows[0], 1e-6, False)
    assert normed.eq(1).all() and total.eq(rank.size + 1).all()
    return detoured, ordered.call_count
