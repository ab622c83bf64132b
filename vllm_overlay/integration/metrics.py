"""What we add to vLLM's /metrics."""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vllm_overlay.supervision import board


def count_failed_alone() -> None:
    """Call once for each such request, in any one process of the server (not in every rank)."""
    board.current().count_failed_alone()


class _Collector(Collector):
    """Reads the whole server's figures at each scrape, so every API server process gives the same."""

    def collect(self) -> Iterator[Metric]:
        records = board.current().read()
        plan = GaugeMetricFamily(
            "vllm_overlay_plan_info", "How the tensor-parallel ranks communicate.", labels=["path"]
        )
        for path in sorted({record.plan for record in records if record.plan}):
            plan.add_metric([path], 1)
        yield plan
        yield CounterMetricFamily(
            "vllm_overlay_requests_failed_alone",
            "Requests that failed in the engine while the rest of their batch went on.",
            value=sum(record.failed_alone for record in records),
        )
        yield CounterMetricFamily(
            "vllm_overlay_communication_timeouts",
            "Times that the server gave up waiting for a rank.",
            value=sum(record.is_verdict and record.timed_out for record in records),
        )


_collector = _Collector()


def register(registry: CollectorRegistry) -> None:
    """vLLM hands over one global registry each time that a process builds an app."""
    with contextlib.suppress(KeyError):
        registry.unregister(_collector)
    registry.register(_collector)
