"""Times each route of a collective at each size, with all ranks running."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from vllm_overlay.comm import device as gpu
from vllm_overlay.comm.launcher import Launcher
from vllm_overlay.comm.routes import COPY, Route
from vllm_overlay.comm.vote import SetUp
from vllm_overlay.plan.table import Timings, method_of

_REPLAYS = 3
_MOST_CALLS = 32
_SETTINGS = 4
_GRAPH_MICROSECONDS = 2000
"""Fewer calls go in a graph where each is slow, as on a GPU that other programs take turns on."""
_OVERRUN = 1.0
"""Seconds past the budget at which even the sizes of decoding go untimed."""
_HOPELESS = 1.5
_HOPELESS_FROM = 64 << 10
"""From this size on, a mailbox route that far behind the best is not tried on larger ones."""
_ALWAYS_TIMED = 256 << 10
"""The sizes of decoding."""
_COPIES_FROM = 1 << 20


def time_calls(
    set_up: SetUp, calls: Mapping[str, Callable[[], object]], repeats: int, replays: int, eager: bool = False
) -> dict[str, float]:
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


def time_routes(
    set_up: SetUp,
    launcher: Launcher,
    routes: Mapping[str, Route],
    operands_of: Callable[[int], Sequence[Any]],
    sizes: Sequence[int],
    fallback: str,
    budget: float,
) -> Timings:
    """Sizes for which `budget` has too few seconds left go untimed. Only the GPU's time counts."""
    timings: dict[int, dict[str, float]] = {}
    settings = {
        method_of(name): [other for other in routes if method_of(other) == method_of(name)] for name in routes
    }
    trying = [name for names in settings.values() for name in names[:_SETTINGS]]
    with gpu.side_stream(launcher.device), set_up.step("time the collectives"):
        pilot = {trying[0]: partial(routes[trying[0]], *operands_of(sizes[0]))}
        times = time_calls(set_up, pilot, 2, _REPLAYS)
        for size, next_size in zip(sizes, [*sizes[1:], 0], strict=True):
            operands = operands_of(size)
            calls = {name: partial(routes[name], *operands) for name in trying}
            copies = {name: calls.pop(name) for name in trying if method_of(name) == COPY}
            copies = copies if size >= _COPIES_FROM else {}
            repeats = max(
                2, min(_MOST_CALLS, (1 << 20) // size, int(_GRAPH_MICROSECONDS / max(min(times.values()), 1)))
            )
            timings[size] = times = time_calls(set_up, calls | copies, repeats, _REPLAYS)
            if copies:
                # They take many calls to CUDA, which only a graph hides.
                for name, eagerly in time_calls(set_up, copies, repeats, 1, eager=True).items():
                    times[name] = max(times[name], eagerly)
            trying = _worth_trying_next(settings, times, size, fallback)
            launcher.control.check()
            spent = sum(times.values()) * repeats * (_REPLAYS + 2) / 1e6
            budget -= spent
            late = budget < -_OVERRUN or (size >= _ALWAYS_TIMED and spent * next_size / size > budget)
            if late or trying == [fallback]:
                break
    return timings


def _worth_trying_next(
    settings: Mapping[str, list[str]], times: Mapping[str, float], size: int, fallback: str
) -> list[str]:
    """Larger sizes want longer pauses, so each method's best is tried again with those around it."""
    trying = []
    for method, names in settings.items():
        if method in (fallback, COPY):
            trying += names
        elif timed := [name for name in names if name in times]:
            best = min(timed, key=times.__getitem__)
            # One shot only loses ground as sizes grow.
            may_gain = size < _HOPELESS_FROM and "one-shot" not in method
            if may_gain or times[best] < min(times.values()) * _HOPELESS:
                trying += names[max(names.index(best) - 1, 0) :][:_SETTINGS]
    return trying
