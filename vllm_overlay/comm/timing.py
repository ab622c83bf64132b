"""Times each way of all-reducing at each size, with all ranks running."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from vllm_overlay.comm import device as gpu
from vllm_overlay.comm.vote import SetUp
from vllm_overlay.plan.table import NCCL, Timings

Route = Callable[[torch.Tensor, torch.Tensor], object]
"""All-reduces the first tensor into the second, on the current stream."""

_SIZES = (256, *(1 << power for power in range(11, 25)))
_BUDGET = 1.5
"""Seconds. Sizes that a slow link leaves no time for go untimed."""
_HOPELESS = 1.5
_HOPELESS_FROM = 64 << 10
"""From this size on, a route that far behind the best is not tried on larger ones."""


def time_call(set_up: SetUp, call: Callable[[], object], calls: int, replays: int) -> float:
    """Microseconds a call in a CUDA graph: the slowest rank's median. Equal on all ranks."""
    call()  # NCCL connects at a size's first use, which it cannot do inside a capture
    with gpu.captured(lambda: [call() for _ in range(calls)]) as graph:
        set_up.gather(None)
        own = statistics.median(gpu.replay_microseconds(graph, replays))
    return max(set_up.gather(own)) / calls


def time_routes(set_up: SetUp, device: torch.device, routes: Mapping[str, Route]) -> Timings:
    timings: dict[int, dict[str, float]] = {}
    started = time.monotonic()
    with gpu.side_stream(device), set_up.step("time the all-reduce"):
        buffers = torch.zeros(2, _SIZES[-1] // 2, dtype=torch.bfloat16, device=device)
        for size in _SIZES:
            source, result = buffers[:, : size // 2]
            calls = max(2, min(16, (1 << 20) // size))
            before = time.monotonic()
            timings[size] = times = {
                name: time_call(set_up, partial(route, source, result), calls, 3)
                for name, route in routes.items()
            }
            if size >= _HOPELESS_FROM:
                limit = min(times.values()) * _HOPELESS
                routes = {
                    name: route for name, route in routes.items() if name == NCCL or times[name] < limit
                }
            now = time.monotonic()
            # The next size takes up to twice as long as this one.
            late = any(set_up.gather(now - started + 2 * (now - before) > _BUDGET))
            if late or len(routes) == 1:
                break
    return timings
