"""Gathers the facts about a server's GPUs, and proves the peer access that they only claim."""

import logging
import os
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from vllm.config import VllmConfig

from vllm_overlay.comm.probe import OK, probe
from vllm_overlay.comm.vote import SetUp, Vote
from vllm_overlay.machine.live import read_machine
from vllm_overlay.machine.model import Gpu, Machine
from vllm_overlay.plan.decide import Plan, Request, expandable_segments, nccl_p2p_disabled
from vllm_overlay.plan.peers import Pair
from vllm_overlay.plan.world import HostFacts, World, one_host, pairs_to_probe
from vllm_overlay.settings import read_settings

logger = logging.getLogger("vllm.overlay")

_world: World | None = None
_elastic_host: World | None = None


def survey_world(config: VllmConfig, device: torch.device, group: dist.ProcessGroup) -> World | None:
    global _world
    _world = Vote(group).set_up("a survey of the GPUs", partial(_survey, config, device, True))
    return _world


def current_world() -> World | None:
    return _world


def survey_elastic_host(config: VllmConfig) -> World:
    """Ranks that join later have nobody to vote with, so each reads what all the ranks of its host can."""
    global _elastic_host
    _elastic_host = unproved_host(config)
    return _elastic_host


def elastic_host() -> World | None:
    """It is numbered by GPU and not by rank, so no group's plan comes from it."""
    return _elastic_host


def unproved_host(config: VllmConfig) -> World:
    return one_host(read_machine(), _request(config, 1), os.environ.get("NCCL_P2P_LEVEL") or None)


def agree_on_plan(config: VllmConfig | None, device: torch.device, set_up: SetUp) -> Plan:
    """A group that no worker made, such as the weight cache's, surveys itself and is not probed."""
    return (_world or _survey(config, device, False, set_up)).plan_for(set_up.gather(dist.get_rank()))


def _survey(config: VllmConfig | None, device: torch.device, probing: bool, set_up: SetUp) -> World:
    """Rank 0's settings hold, so ranks that see different variables still agree."""
    with set_up.step("read its settings"):
        request, level = set_up.gather(
            (_request(config, set_up.size), os.environ.get("NCCL_P2P_LEVEL") or None)
        )[0]
    with set_up.step("describe its GPU"):
        rank, host = dist.get_rank(), _host()
        members = set_up.gather((rank, host, _gpu(device, rank)))
    with set_up.step("read its host's wiring"):
        ranks, gpus = zip(*((number, gpu) for number, where, gpu in members if where == host), strict=True)
        facts = None
        if rank == ranks[0]:
            machine = _wiring(gpus)
            pairs = pairs_to_probe(machine, request, level) if probing else []
            facts = HostFacts(ranks, machine, _prove(machine, pairs) if pairs else None)
        return World(tuple(filter(None, set_up.gather(facts))), request, level)


def _request(config: VllmConfig | None, ranks: int) -> Request:
    sleeps = bool(config and config.model_config and config.model_config.enable_sleep_mode)
    return Request(
        ranks=ranks,
        allreduce=read_settings().allreduce,
        nccl_p2p_disabled=nccl_p2p_disabled(os.environ),
        custom_all_reduce_disabled=bool(config and config.parallel_config.disable_custom_all_reduce),
        dual_batch_overlap=bool(config and config.parallel_config.use_ubatching),
        remapped_memory=sleeps or expandable_segments(os.environ),
        nccl_multicast_disabled=os.environ.get("NCCL_NVLS_ENABLE") == "0",
    )


def _prove(machine: Machine, pairs: list[Pair]) -> frozenset[Pair]:
    outcomes = probe(machine, pairs)
    if failed := [pair for pair in pairs if outcomes[pair] != OK]:
        logger.warning(
            "Peer access is not proved for %d of the %d pairs that claim it. From GPU %d to GPU %d: %s.",
            len(failed),
            len(pairs),
            *(machine.gpus[position].index for position in failed[0]),
            outcomes[failed[0]],
        )
    return frozenset(pairs).difference(failed)


def _host() -> tuple[str, str]:
    """As NCCL tells hosts apart."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname(), boot_id.read_text() if boot_id.exists() else ""


def _gpu(device: torch.device, rank: int) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(rank, properties.name, f"GPU-{properties.uuid}", (properties.major, properties.minor))


def _wiring(gpus: tuple[Gpu, ...]) -> Machine:
    """Matched by UUID, as CUDA and NVML number GPUs differently. Of GPUs that NVML lacks, little is known."""
    machine = read_machine()
    positions = {gpu.uuid: position for position, gpu in enumerate(machine.gpus)}
    if all(gpu.uuid in positions for gpu in gpus):
        return machine.select([positions[gpu.uuid] for gpu in gpus])
    return replace(machine, gpus=gpus, links=None, p2p=None)
