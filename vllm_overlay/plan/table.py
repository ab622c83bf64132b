"""Turns start-up timings into the route that each size takes."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

NCCL = "NCCL"

_MARGIN = 1.05
"""How much faster than NCCL a route must be: more than timing noise."""
_BANDWIDTH_BOUND = 4 << 20
"""From here on time grows in step with size, so a route that wins goes on winning."""

Timings = Mapping[int, Mapping[str, float]]
"""For each size in bytes, the time of each route that was tried."""


@dataclass(frozen=True)
class Table:
    limits: tuple[int, ...]
    routes: tuple[str, ...]
    """routes[i] takes sizes up to limits[i], and the last takes the rest."""

    def route(self, size: int) -> str:
        return self.routes[bisect_left(self.limits, size)]

    def __str__(self) -> str:
        bounded = [
            f"{route} to {size_text(limit)}" for route, limit in zip(self.routes, self.limits, strict=False)
        ]
        return ", ".join([*bounded, f"{self.routes[-1]} {'above' if bounded else 'at every size'}"])


def make_table(timings: Timings) -> Table:
    """NCCL gets no size if it was not timed, and else every size where ours has not been shown faster."""
    sizes = sorted(timings)
    winners = [_winner(timings[size]) for size in sizes]
    # Between two timed sizes, ours must have won at both.
    routes = [
        NCCL if below == NCCL else winner for below, winner in zip([None, *winners], winners, strict=False)
    ]
    carries_on = sizes[-1] >= _BANDWIDTH_BOUND or NCCL not in timings[sizes[-1]]
    routes.append(winners[-1] if carries_on else NCCL)
    runs = [list(run) for _, run in groupby(range(len(routes)), routes.__getitem__)]
    return Table(tuple(sizes[run[-1]] for run in runs[:-1]), tuple(routes[run[0]] for run in runs))


def _winner(times: Mapping[str, float]) -> str:
    return min(times, key=lambda route: times[route] * (1 if route == NCCL else _MARGIN))


def size_text(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"
