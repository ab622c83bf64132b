"""Turns start-up timings into the algorithm that each size takes."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from vllm_overlay.collectives.algorithms.algorithm import LARGE_BYTES, Algorithm
from vllm_overlay.utils.sizes import size_text

_MARGIN = 1.05
"""How much faster than the fallback an algorithm must be: more than timing noise."""
BANDWIDTH_BOUND = 4 << 20
"""From here on time grows in step with size, so an algorithm that wins goes on winning."""

Times = Mapping[Algorithm, float]
Timings = Mapping[int, Times]
"""For each size in bytes, the microseconds of each algorithm that was tried."""


@dataclass(frozen=True)
class Table:
    limits: tuple[int, ...]
    algorithms: tuple[Algorithm, ...]
    """algorithms[i] takes sizes up to limits[i], and the last takes the rest."""

    @property
    def is_lossy(self) -> bool:
        return any(each.count_wrong for each in self.algorithms)

    def choose(self, size: int) -> Algorithm:
        return self.algorithms[bisect_left(self.limits, size)]

    def from_on(self, size: int, algorithm: Algorithm) -> "Table":
        """The same table, but for `algorithm` taking `size` and all above it."""
        kept = bisect_left(self.limits, size - 1)
        return Table((*self.limits[:kept], size - 1), (*self.algorithms[: kept + 1], algorithm))

    def __str__(self) -> str:
        table = _merged(self.limits, [replace(each, setting=0) for each in self.algorithms])
        ends = (f"below {size_text(end + 1)}" if end % 2 else f"to {size_text(end)}" for end in table.limits)
        bounded = [f"{each.name} {end}" for each, end in zip(table.algorithms, ends, strict=False)]
        return ", ".join([*bounded, f"{table.algorithms[-1].name} {'above' if bounded else 'at every size'}"])


def make_table(timings: Timings) -> Table:
    """Gives each size its fastest algorithm, or a timed fallback where none has been shown faster."""
    sizes = sorted(timings)
    winners = [_winner(timings[size]) for size in sizes]
    rows = []
    for below, size, winner in zip([None, *sizes], sizes, winners, strict=False):
        if below and (between := _between(timings, below, size)) != winner:
            rows.append((size - 1, between))
        rows.append((size, winner))
    limits, algorithms = zip(*rows, strict=True)
    return _merged(limits, [*algorithms, _beyond(timings)])


def _winner(times: Times) -> Algorithm:
    return min(times, key=lambda each: times[each] * (1 if each.is_fallback else _MARGIN))


def _between(timings: Timings, smaller: int, larger: int) -> Algorithm:
    """The algorithm for the sizes between two timed ones. It must have beaten the fallback at both.

    One that was not timed at the smaller size counts as no faster there than at the larger. But one that
    packs must be among the timings of both, which shows that it costs little on data that do not.
    """
    below = timings[smaller]
    above = {each: time for each, time in timings[larger].items() if each.min_bytes <= smaller}
    limit = next((time for each, time in below.items() if each.is_fallback), math.inf)
    proved = {
        each: time
        for each, time in above.items()
        if each.is_fallback or below.get(each, time) * _MARGIN <= limit
        if each in below or not each.packs
    }
    return _winner(proved or above)


def _beyond(timings: Timings) -> Algorithm:
    """The algorithm for the sizes past the last timed one.

    A slow link ends the timing early. An algorithm then keeps its lead if each further byte costs it less
    than it costs NCCL. Small tensors do not show that, since NCCL sends them by another protocol.
    """
    *earlier, last = sorted(timings)
    times = {each: time for each, time in timings[last].items() if each.max_bytes == math.inf}
    fallback = next((each for each in times if each.is_fallback), None)
    if fallback is None or last >= BANDWIDTH_BOUND:
        return _winner(times)
    if not fallback.is_baseline or last < LARGE_BYTES or not earlier:
        return fallback

    def time_a_byte(each: Algorithm) -> float:
        if each not in timings[earlier[-1]]:
            return times[each] / last
        return (times[each] - timings[earlier[-1]][each]) / (last - earlier[-1])

    cheaper = {each: times[each] for each in times if time_a_byte(each) * _MARGIN <= time_a_byte(fallback)}
    return _winner(cheaper | {fallback: times[fallback]})


def _merged(limits: Sequence[int], algorithms: Sequence[Algorithm]) -> Table:
    runs = [list(run) for _, run in groupby(range(len(algorithms)), algorithms.__getitem__)]
    return Table(tuple(limits[run[-1]] for run in runs[:-1]), tuple(algorithms[run[0]] for run in runs))
