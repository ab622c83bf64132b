"""Where a request's time goes, by torch's profiler on rank 0 of a pool's server."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from vllm_overlay.bench.server import Server, ServerFailed
from vllm_overlay.collectives.ops.registry import KERNELS

IDLE = "(idle)"
Kernels = Mapping[str, tuple[float, float]]
"""Each kernel's calls and microseconds."""

_STEPS = 16
_COMMUNICATING = ("nccl", *(kernel.name for kernel in KERNELS))
_NAME_LENGTH = 60


def kernels_in_a_request(server: Server, prompt_tokens: int, tokens: int, copies: int = 1) -> Kernels:
    """Profiles one request, or its copies at once. The server is slower ever after."""
    _call(server, "start_trace")
    server.complete([[8] * prompt_tokens] * copies, tokens)
    kernels: Kernels = _call(server, "stop_trace")["results"][0]
    return kernels


def kernels_in_a_step(server: Server, tokens_a_step: int = 1, requests: int = 1) -> Kernels:
    """Profiles a decode step. Requests that arrive a step apart make it seem a little longer."""
    kernels = kernels_in_a_request(server, 1, 1 + (_STEPS - 1) * tokens_a_step, requests)
    return {name: (calls / _STEPS, time / _STEPS) for name, (calls, time) in kernels.items()}


def summarize(trace: Iterable[tuple[str, float, float]]) -> Kernels:
    """Takes each launch's name, start and end. A launch that overlaps earlier ones counts from their end.

    Times are the middle half's, scaled up: in the first steps a rank waits for the others' profilers.
    """
    launches = sorted(trace, key=lambda launch: launch[2])
    first, last = len(launches) // 4, len(launches) - len(launches) // 4
    times: defaultdict[str, float] = defaultdict(float)
    for place in range(max(first, 1), last):
        (name, start, end), free = launches[place], launches[place - 1][2]
        times[name] += end - max(start, free)
        times[IDLE] += max(start - free, 0)
    calls = Counter(name for name, _, _ in launches)
    return {
        name: (calls[name], times[name] * len(launches) / (last - first)) for name in (*calls, IDLE) if calls
    }


def communicates(kernel: str) -> bool:
    return kernel.startswith(_COMMUNICATING)


def step_milliseconds(kernels: Kernels) -> dict[str, float]:
    """Adds up a step by kind. Our norms count as collectives, and so does all waiting for another rank."""
    totals = dict.fromkeys(("collectives", "other_kernels", "idle"), 0.0)
    for name, (_, time) in kernels.items():
        totals["idle" if name == IDLE else "collectives" if communicates(name) else "other_kernels"] += time
    return {kind: round(time / 1000, 2) for kind, time in totals.items()}


def costliest(kernels: Kernels) -> list[dict[str, Any]]:
    """Lists the kernels that take a hundredth of the step or more."""
    whole = sum(time for _, time in kernels.values())
    return [
        {"kernel": name[:_NAME_LENGTH], "calls": round(calls), "us": round(time)}
        for name, (calls, time) in sorted(kernels.items(), key=lambda item: -item[1][1])
        if name != IDLE and time >= whole / 100
    ]


def _call(server: Server, method: str) -> Any:
    reply = server.post("/collective_rpc", {"method": method})
    if reply.status != 200:
        raise ServerFailed(f"The server answered {reply.status} to {method}: {reply.text}")
    return reply.json() if method == "stop_trace" else None
