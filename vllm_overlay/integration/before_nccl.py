"""Runs in every worker before any NCCL communicator exists, since the first one fixes NCCL's P2P level."""

import logging
import os

import torch.distributed as dist
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.platforms import current_platform

from vllm_overlay.errors import OverlayError
from vllm_overlay.integration import multicast_check
from vllm_overlay.integration.opt_ins import check_opt_ins
from vllm_overlay.integration.survey import survey_elastic_host, survey_world
from vllm_overlay.integration.transfers import check_transfers
from vllm_overlay.plan.world import World, keeps_graph_buffers_from_nccl, keeps_nccl_to_nvlink

logger = logging.getLogger("vllm.overlay")


def check_peer_access(config: VllmConfig) -> None:
    if not current_platform.is_cuda():
        return
    check_transfers(config)
    group = get_world_group()
    world: World | None
    if config.parallel_config.enable_elastic_ep:
        world = survey_elastic_host(config)
        check_opt_ins(config, world)
    elif group.world_size < 2:
        return
    elif world := survey_world(config, group.device, group.cpu_group):
        check_opt_ins(config, world)
        size = config.parallel_config.tensor_parallel_size
        multicast_check.check_server(world, size, group.device, group.cpu_group)
    _restrain_nccl(world)


def _restrain_nccl(world: World | None) -> None:
    if world is None or keeps_graph_buffers_from_nccl(world):
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if world is None or keeps_nccl_to_nvlink(world):
        _keep_nccl_to_nvlink()


def _keep_nccl_to_nvlink() -> None:
    if envs.VLLM_DISTRIBUTED_USE_SPLIT_GROUP:
        raise OverlayError(
            "Peer access over PCIe is not proved here, and VLLM_DISTRIBUTED_USE_SPLIT_GROUP=1 starts NCCL "
            "too early to be kept off it. Unset that variable, or set NCCL_P2P_LEVEL=NVL."
        )
    os.environ["NCCL_P2P_LEVEL"] = "NVL"
    if dist.get_rank() == 0:
        logger.info("NCCL_P2P_LEVEL is now NVL: NCCL keeps any NVLinks, and avoids unproved peer access.")
