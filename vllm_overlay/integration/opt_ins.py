"""Refuses the features that map peer memory and have no fallback, where they would crash or hang."""

import logging

import torch.distributed as dist
from vllm import envs
from vllm.config import VllmConfig

from vllm_overlay.errors import OverlayError
from vllm_overlay.plan import opt_ins
from vllm_overlay.plan.world import World

logger = logging.getLogger("vllm.overlay")


def check_opt_ins(config: VllmConfig, world: World) -> None:
    """Every rank judges every group, so all of them refuse or none does."""
    _change_defaults(config, world)
    for feature, obstacle in opt_ins.refusals(_asked(config), world):
        raise OverlayError(f"{feature.refusal(obstacle)} {feature.advice}.")


def _asked(config: VllmConfig) -> opt_ins.OptIns:
    parallel, kernel, engram = config.parallel_config, config.kernel_config, config.engram_config
    is_moe = config.model_config is None or config.model_config.is_moe
    return opt_ins.OptIns(
        parallel.tensor_parallel_size,
        parallel.prefill_context_parallel_size,
        parallel.pipeline_parallel_size,
        elastic=parallel.enable_elastic_ep,
        expert_parallel=parallel.enable_expert_parallel,
        exchanges_tokens=is_moe and parallel.use_all2all,
        all2all_backend=parallel.all2all_backend,
        moe_backends={
            "--moe-backend": kernel.moe_backend,
            "--speculative-config.moe_backend": getattr(config.speculative_config, "moe_backend", None),
        },
        monokernel="--monokernel (decode_backend=latency_specialized)" if kernel.monokernel else None,
        eplb_communicator=parallel.eplb_config.communicator if parallel.enable_eplb else None,
        embedding_in_peers=bool(engram and engram.embedding_across_dp and not engram.cpu_offload),
        nccl_windows=envs.VLLM_USE_NCCL_SYMM_MEM,
    )


def _change_defaults(config: VllmConfig, world: World) -> None:
    """The user asked for neither: vLLM chose by the GPUs' model, and by what is installed."""
    parallel, asked = config.parallel_config, _asked(config)
    one_sided = opt_ins.all_to_all("flashinfer_nvlink_one_sided")
    if parallel._all2all_backend_auto_one_sided and (obstacle := opt_ins.obstacle(one_sided, asked, world)):
        parallel.all2all_backend = opt_ins.PLAIN_ALL_TO_ALL
        config._sync_draft_all2all_backend()
        _say(f"The all-to-all back end is {parallel.all2all_backend}", obstacle)
    eplb, nixl = parallel.eplb_config, opt_ins.eplb("nixl", asked)
    if eplb._nixl_by_default and (obstacle := opt_ins.obstacle(nixl, asked, world)):
        eplb.communicator = asked.plain_eplb_communicator
        eplb.use_async &= eplb.communicator != "pynccl"  # NCCL would be used on two streams at once.
        _say(f"EPLB's communicator is {eplb.communicator}, with use_async={eplb.use_async}", obstacle)


def _say(change: str, obstacle: str) -> None:
    if dist.get_rank() == 0:
        logger.info("%s, because %s.", change, obstacle)
