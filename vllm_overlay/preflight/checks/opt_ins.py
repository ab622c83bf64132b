"""Features that map peer memory with no fallback. The workers refuse them, as integration/opt_ins.py says."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_overlay.plan.world import HostFacts, World, keeps_nccl_to_nvlink, pairs_to_probe
from vllm_overlay.preflight.finding import Finding, error_if
from vllm_overlay.preflight.situation import Situation

_PLAIN_ALL_TO_ALL = "allgather_reducescatter"
_WITHOUT_PEER_MEMORY = (None, "auto", "naive", "pplx", "alltoall_batched", "passthrough", _PLAIN_ALL_TO_ALL)
MEGA_MOE_BACKENDS = ("deep_gemm_mega_moe", "flashinfer_moe_ep_cutedsl", "flashinfer_moe_ep_mega_deep_gemm")
_SYMMETRIC, _SPLIT_GROUP = "VLLM_USE_NCCL_SYMM_MEM", "VLLM_DISTRIBUTED_USE_SPLIT_GROUP"


class _Feature(NamedTuple):
    name: str
    fix: str
    spans_replicas: bool
    certain: bool = True
    """False where vLLM may not use it after all."""


def refused(s: Situation) -> Iterator[Finding]:
    """Supposes that the probe will pass. At start-up the workers, which know more, have the last word."""
    given = s.arguments
    if given.enable_elastic_ep or len(s.local.gpus) < 2:
        return
    # Replicas of a model without experts are servers apart.
    count = len(s.local.gpus) if given.enable_expert_parallel else min(len(s.local.gpus), given.ranks)
    machine, level = s.local.select(range(count)), s.environ.get("NCCL_P2P_LEVEL") or None
    proved = frozenset(pairs_to_probe(machine, s.request, level)) or None
    world = World((HostFacts(tuple(range(count)), machine, proved),), s.request, level)
    sure = bool(s.given and machine.links) and not s.starting and given.nnodes == 1 and s.will_use(count)

    for feature in _features(s):
        judge = world
        if feature.name.startswith(_SYMMETRIC):
            judge = replace(world, request=replace(s.request, custom_all_reduce_disabled=False))
        if obstacle := next(filter(None, map(judge.obstacle, _groups(s, count, feature))), None):
            evidence = f"{feature.name} maps other GPUs' memory, but {obstacle}. The workers refuse that."
            yield Finding("peer-memory-refused", error_if(sure and feature.certain), evidence, feature.fix)
    if _is_on(_SPLIT_GROUP, s) and keeps_nccl_to_nvlink(world):
        yield Finding(
            "peer-memory-refused",
            error_if(sure and machine.p2p),
            f"{_SPLIT_GROUP}=1 starts NCCL too early to be kept off unproved peer access. "
            "The workers refuse that.",
            "NCCL_P2P_LEVEL=NVL",
        )


def _features(s: Situation) -> Iterator[_Feature]:
    given = s.arguments
    experts = given.enable_expert_parallel
    exchanges = experts and given.data_parallel_size * given.prefill_context_parallel_size > 1
    if exchanges and given.all2all_backend not in _WITHOUT_PEER_MEMORY:
        yield _Feature(
            f"--all2all-backend {given.all2all_backend}",
            f"--all2all-backend {_PLAIN_ALL_TO_ALL}",
            spans_replicas=True,
            certain=given.all2all_backend != "flashinfer_nvlink_one_sided",
        )
    if (backend := (given.moe_backend or "").lower().replace("-", "_")) in MEGA_MOE_BACKENDS:
        yield _Feature(f"--moe-backend {backend}", "--moe-backend auto", spans_replicas=True)
    if given.monokernel:
        yield _Feature("--monokernel", "--no-monokernel", spans_replicas=experts)
    if _is_on(_SYMMETRIC, s):
        yield _Feature(f"{_SYMMETRIC}=1", f"{_SYMMETRIC}=0", spans_replicas=exchanges)


def _groups(s: Situation, count: int, feature: _Feature) -> list[list[int]]:
    """The ranks of each pipeline stage, or of each tensor-parallel group."""
    size, stages = s.arguments.tensor_parallel_size, s.arguments.pipeline_parallel_size
    if not feature.spans_replicas:
        return [list(range(start, start + size)) for start in range(0, count, size)]
    width = size * s.arguments.prefill_context_parallel_size
    return [[rank for rank in range(count) if rank // width % stages == stage] for stage in range(stages)]


def _is_on(name: str, s: Situation) -> bool:
    return s.environ.get(name, "").strip() == "1"
