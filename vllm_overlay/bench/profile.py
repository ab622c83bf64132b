"""Where a decode step's time goes, by torch's profiler on rank 0 of a fleet's server."""

from typing import Any

from vllm_overlay.bench.server import Server, ServerFailed
from vllm_overlay.kernels.layout import KERNELS

_STEPS = 16
_COMMUNICATING = ("nccl", *KERNELS)


def kernels_in_a_step(server: Server) -> dict[str, tuple[float, float]]:
    """Each kernel's calls and microseconds, with one request. The server is slower ever after."""
    _call(server, "start_trace")
    server.complete([8], _STEPS)
    kernels = _call(server, "stop_trace")["results"][0]
    return {name: (calls / _STEPS, time / _STEPS) for name, (calls, time) in kernels.items()}


def communicates(kernel: str) -> bool:
    return kernel.startswith(_COMMUNICATING)


def step_milliseconds(server: Server) -> dict[str, float]:
    """Our norms count as collectives, whole. So does all waiting for another rank."""
    totals = {"collectives": 0.0, "other_kernels": 0.0}
    for name, (_, time) in kernels_in_a_step(server).items():
        totals["collectives" if communicates(name) else "other_kernels"] += time
    return {kind: round(time / 1000, 2) for kind, time in totals.items()}


def _call(server: Server, method: str) -> Any:
    reply = server.post("/collective_rpc", {"method": method})
    if reply.status != 200:
        raise ServerFailed(f"The server answered {reply.status} to {method}: {reply.text}")
    return reply.json() if method == "stop_trace" else None
