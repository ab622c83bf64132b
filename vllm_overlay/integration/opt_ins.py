"""Refuses the features that map peer memory and have no fallback, where they would crash or hang."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch.distributed as dist
from vllm import envs
from vllm.config import VllmConfig
from vllm.config.kernel import MEGA_MOE_BACKENDS

from vllm_overlay.errors import OverlayError
from vllm_overlay.plan.world import World

logger = logging.getLogger("vllm.overlay")

_PLAIN_ALL_TO_ALL = "allgather_reducescatter"
_WITHOUT_PEER_MEMORY = (_PLAIN_ALL_TO_ALL, "alltoall_batched", "passthrough")


def check_opt_ins(config: VllmConfig, world: World) -> None:
    """Every rank judges every group, so all of them refuse or none does."""
    parallel = config.parallel_config
    width = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    ranks, count = range(world.request.ranks), parallel.pipeline_parallel_size
    stages = [[rank for rank in ranks if rank // width % count == stage] for stage in range(count)]
    size = parallel.tensor_parallel_size
    replicas = [list(ranks[start : start + size]) for start in ranks[::size]]

    if parallel._all2all_backend_auto_one_sided and (obstacle := _first_obstacle(world, stages)):
        _use_plain_all_to_all(config, obstacle)
    for feature, fix, spans_replicas in _features(config):
        if obstacle := _first_obstacle(world, stages if spans_replicas else replicas):
            raise OverlayError(f"{feature} maps other GPUs' memory, but {obstacle}. {fix}.")
    if envs.VLLM_USE_NCCL_SYMM_MEM:
        nccls_own = replace(world, request=replace(world.request, custom_all_reduce_disabled=False))
        if obstacle := _first_obstacle(nccls_own, stages if parallel.use_all2all else replicas):
            raise OverlayError(
                f"VLLM_USE_NCCL_SYMM_MEM=1 maps other GPUs' memory, but {obstacle}. Set it to 0."
            )


def _features(config: VllmConfig) -> Iterator[tuple[str, str, bool]]:
    """Each with its fix, and whether it spans the data-parallel replicas or only a tensor-parallel group."""
    parallel, kernel = config.parallel_config, config.kernel_config
    is_moe = config.model_config is None or config.model_config.is_moe
    if is_moe and parallel.use_all2all and parallel.all2all_backend not in _WITHOUT_PEER_MEMORY:
        yield (
            f"--all2all-backend {parallel.all2all_backend}",
            f"Use --all2all-backend {_PLAIN_ALL_TO_ALL}",
            True,
        )
    for backend in (kernel.moe_backend, getattr(config.speculative_config, "moe_backend", None)):
        if backend in MEGA_MOE_BACKENDS:
            yield f"--moe-backend {backend}", "Use --moe-backend auto", True
    if kernel.monokernel:
        yield (
            "--monokernel (decode_backend=latency_specialized)",
            "Leave it out",
            parallel.enable_expert_parallel,
        )
    if config.engram_config and config.engram_config.embedding_across_dp and parallel.nnodes > 1:
        yield "--engram-config.embedding_across_dp", "Leave it out", True


def _first_obstacle(world: World, groups: list[list[int]]) -> str | None:
    return next(filter(None, map(world.obstacle, groups)), None)


def _use_plain_all_to_all(config: VllmConfig, obstacle: str) -> None:
    """The user asked for nothing: vLLM chose its NVLink back end by the GPUs' model."""
    config.parallel_config.all2all_backend = _PLAIN_ALL_TO_ALL
    config._sync_draft_all2all_backend()
    if dist.get_rank() == 0:
        logger.info("The all-to-all back end is %s, because %s.", _PLAIN_ALL_TO_ALL, obstacle)
