"""What a rank gives to /metrics. `supervision.metrics` reads it from the status table."""

from collections.abc import Mapping

import torch
from vllm.platforms import current_platform

from vllm_overlay.collectives.autotune.speedups import speedups
from vllm_overlay.supervision import pcie_link, status_table
from vllm_overlay.worker.group import Group, TensorParallelGroup


def publish(groups: Mapping[str, Group]) -> None:
    """Publishes how this rank's start went, and from now on its GPU's link. Call it after the warm-up."""
    table = status_table.current()
    if not table.joined:
        return
    table.publish(fell_back=any(group.fell_back for group in groups.values()))
    group = groups.get("tp")
    if group and (host := group.host):
        chosen = host.tables["all_reduce"]
        table.publish(
            speedups=speedups(host.timings["all_reduce"], chosen),
            int8_wire=chosen.is_lossy,
        )
    if isinstance(group, TensorParallelGroup) and (overlap := group.overlap) and overlap.choice:
        table.publish(overlap_from_tokens=overlap.choice.from_tokens)
    if current_platform.is_cuda():
        pcie_link.watch(table, f"GPU-{torch.cuda.get_device_properties().uuid}")
