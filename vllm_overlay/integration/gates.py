"""What the patches ask before vLLM maps a peer's memory. Each answer is the same on all ranks of a group."""

from collections.abc import Sequence

import torch.distributed as dist

from vllm_overlay.integration import group as tensor_parallel
from vllm_overlay.integration.survey import current_world, elastic_host
from vllm_overlay.integration.upstream_paths import UpstreamPaths
from vllm_overlay.plan.world import peer_memory_ban


def paths() -> UpstreamPaths | None:
    """Of the tensor-parallel group. None where vLLM is left to itself."""
    current = tensor_parallel.current()
    return current.upstream if current else None


def peer_memory() -> bool:
    return tensor_parallel.allows_peer_memory()


def multicast() -> bool:
    current = paths()
    return current is None or current.multicast


def peer_memory_in(group: dist.ProcessGroup) -> bool:
    world = current_world()
    if world is None:
        return peer_memory()
    ranks: Sequence[int] = dist.get_process_group_ranks(group)
    return len(ranks) < 2 or world.plan_for(ranks).peer_memory


def nvlink() -> bool:
    """Whether GPUs that NVLink joins may use it outside NCCL."""
    world = current_world() or elastic_host()
    return world is None or not any(peer_memory_ban(host.machine, world.request) for host in world.hosts)
