"""Times each algorithm of a collective at each size, with all ranks running."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from vllm_overlay.collectives.algorithms.algorithm import LARGE_BYTES, Algorithm
from vllm_overlay.collectives.algorithms.narrow_wire import make_unpackable
from vllm_overlay.collectives.autotune.table import BANDWIDTH_BOUND, Times, Timings
from vllm_overlay.collectives.runtime.launcher import Launcher
from vllm_overlay.distributed.vote import SetUp
from vllm_overlay.utils import device as gpu
from vllm_overlay.utils.sizes import size_text

_Key = TypeVar("_Key")
_REPLAYS = 3
_MAX_CALLS = 32
_SETTINGS = 5
_GRAPH_BYTES = 1 << 20
_GRAPH_MICROSECONDS = 2000
"""Fewer calls go in a graph where each is slow, as on a GPU that other programs take turns on."""
_OVERRUN = 1.0
"""Seconds past the budget at which the remaining small sizes go untimed."""
_TURN_MICROSECONDS = 1000
"""No link takes this long for the smallest size: the ranks are taking turns on a GPU."""
_DRIFT = 1.5
"""How far a sample may be from a kept time. Half the lanes, or one PCIe generation less, make it 2."""
_HOPELESS = 1.5
"""An algorithm that far behind the best is not tried on larger sizes, unless it may yet catch up."""
_DELAYS_TO = 256 << 10
"""Up to this size several poll delays are tried."""
_UNPACKABLE = 1.05
"""How much slower packing may make a size for data that do not pack."""


def time_calls(
    set_up: SetUp, calls: Mapping[_Key, Callable[[], object]], repeats: int, replays: int, eager: bool = False
) -> dict[_Key, float]:
    """Microseconds for each call, in a CUDA graph or not: the slowest rank's median. Equal on all ranks."""

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(repeats):
            call()

    set_up.gather(None)  # NCCL would wait for ever for a rank that has failed on its way here
    for call in calls.values():
        call()  # NCCL connects at a size's first use, which it cannot do inside a capture
    with ExitStack() as graphs:
        runs: list[Callable[[], object]] = [partial(repeat, call) for call in calls.values()]
        if not eager:
            runs = [graphs.enter_context(gpu.captured(run)).replay for run in runs]
        set_up.gather(None)
        own = [statistics.median(gpu.microseconds(run, replays)) / repeats for run in runs]
    return dict(zip(calls, map(max, zip(*set_up.gather(own), strict=True)), strict=True))


def time_algorithms(
    set_up: SetUp,
    launcher: Launcher,
    algorithms: Sequence[Algorithm],
    operands_of: Callable[[int], Sequence[Any]],
    sizes: Sequence[int],
    budget: float,
) -> Timings:
    """Times rising sizes, dropping hopeless algorithms, until `budget` seconds of the GPU's are spent.

    One large size is timed however slow the link is, since that decides all of prefill. A size's timings
    leave out packing that costs too much on data that do not pack. That check is outside the budget.
    """
    timings: dict[int, Times] = {}
    families = [list(settings) for _, settings in groupby(algorithms, lambda each: each.name)]
    trying = [each for settings in families for each in settings[:_SETTINGS]]
    with gpu.side_stream(launcher.device), set_up.step("time the collectives"):
        times = time_calls(set_up, {trying[0]: partial(trying[0].run, *operands_of(sizes[0]))}, 2, _REPLAYS)
        taking_turns = times[trying[0]] > _TURN_MICROSECONDS
        for size, next_size in zip(sizes, [*sizes[1:], 0], strict=True):
            if size < LARGE_BYTES and budget < -_OVERRUN:
                continue
            due = [each for each in trying if _is_timed_at(each, size)]
            repeats, operands = _repeats(size, min(times.values())), operands_of(size)
            times = _time_size(set_up, due, operands, repeats)
            costly = _time_costly_packing(set_up, times, operands, repeats)
            del operands
            timings[size] = {each: time for each, time in times.items() if each not in costly}
            ranked = {**times, **costly}
            trying = [each for settings in families for each in _worth_trying_next(settings, ranked, size)]
            launcher.abort_state.check()
            budget -= _seconds(times.values(), repeats)
            ahead = [times[each] * next_size / size for each in trying if each in times]
            late = _seconds(ahead, 1) > budget if size >= LARGE_BYTES else taking_turns and budget < -_OVERRUN
            if late or all(each.is_fallback for each in trying):
                break
    return timings


def find_drift(
    set_up: SetUp, launcher: Launcher, timings: Timings, operands_of: Callable[[int], Sequence[Any]]
) -> str | None:
    """Times one kept size again, and says how it differs if the kept timings no longer hold."""
    size = min((size for size in timings if size >= LARGE_BYTES), default=max(timings))
    kept = timings[size]
    fastest = min(kept, key=kept.__getitem__)
    sample = [each for each in kept if each == fastest or each.is_fallback]
    with gpu.side_stream(launcher.device), set_up.step("time the collectives"):
        times = _time_size(set_up, sample, operands_of(size), _repeats(size, kept[fastest]))
        launcher.abort_state.check()
    for each, time in times.items():
        if max(time, kept[each]) > _DRIFT * min(time, kept[each]):
            return f"{size_text(size)} by {each.name} took {kept[each]:.0f} µs, and now takes {time:.0f}"
    return None


def _is_timed_at(algorithm: Algorithm, size: int) -> bool:
    large_enough = size >= LARGE_BYTES or not algorithm.for_large_tensors
    return large_enough and algorithm.min_bytes <= size <= algorithm.max_bytes


def _time_size(
    set_up: SetUp, algorithms: Sequence[Algorithm], operands: Sequence[Any], repeats: int
) -> dict[Algorithm, float]:
    calls = {each: partial(each.run, *operands) for each in algorithms}
    times = time_calls(set_up, calls, repeats, _REPLAYS)
    if slow_to_launch := {each: call for each, call in calls.items() if each.many_launches}:
        for each, eagerly in time_calls(set_up, slow_to_launch, repeats, 1, eager=True).items():
            times[each] = max(times[each], eagerly)
    return times


def _time_costly_packing(set_up: SetUp, times: Times, operands: Sequence[Any], repeats: int) -> Times:
    """The packing algorithms that cost too much on data that do not pack, each with its last time.

    One must fail twice, since noise would otherwise cost every later start its gain.
    """
    plain = min((each for each in times if not each.narrow_wire), key=times.__getitem__, default=None)
    if plain is None:
        return {}
    packing = {each: time for each, time in times.items() if each.packs}
    no_gain = {each: time for each, time in packing.items() if time > times[plain] * _UNPACKABLE}
    costly = {each: time for each, time in packing.items() if each not in no_gain}
    for _ in range(2):
        if costly:
            make_unpackable(operands[0])
            unpacked = _time_size(set_up, [plain, *costly], operands, repeats)
            costly = {each: time for each, time in unpacked.items() if time > unpacked[plain] * _UNPACKABLE}
    return no_gain | costly


def _repeats(size: int, microseconds: float) -> int:
    """Calls in a graph: enough to hide the graph's own launch."""
    if size >= BANDWIDTH_BOUND:
        return 1
    return max(2, min(_MAX_CALLS, _GRAPH_BYTES // size, int(_GRAPH_MICROSECONDS / max(microseconds, 1))))


def _seconds(microseconds: Iterable[float], repeats: int) -> float:
    return sum(microseconds) * repeats * (_REPLAYS + 2) / 1e6


def _worth_trying_next(settings: list[Algorithm], times: Times, size: int) -> list[Algorithm]:
    """Which settings of one algorithm to time at the next size."""
    first, timed = settings[0], sorted((each for each in settings if each in times), key=times.__getitem__)
    if first.is_fallback or size < (BANDWIDTH_BOUND if first.for_large_tensors else first.min_bytes):
        return settings
    may_gain = size < first.catches_up_by
    if not timed or not (may_gain or times[timed[0]] < min(times.values()) * _HOPELESS):
        return []
    # Larger sizes want longer poll delays, so the best is tried again with those around it.
    start = min(settings.index(timed[0]) - 1, len(settings) - _SETTINGS)
    around = settings[max(start, 0) :][:_SETTINGS]
    return around if size < _DELAYS_TO else timed[: 2 if first.for_large_tensors else 1]
