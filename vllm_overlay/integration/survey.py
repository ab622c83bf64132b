"""Gathers the facts about a tensor-parallel group, and makes its one plan."""

import os
import socket
from dataclasses import replace
from pathlib import Path

import torch
from vllm.config import VllmConfig

from vllm_overlay.comm.vote import SetUp
from vllm_overlay.machine.live import read_machine
from vllm_overlay.machine.model import Gpu, Machine
from vllm_overlay.plan.decide import Plan, Request, make_plan, nccl_p2p_disabled
from vllm_overlay.settings import read_settings


def agree_on_plan(config: VllmConfig | None, device: torch.device, set_up: SetUp) -> Plan:
    """Rank 0 decides, so ranks that see different variables or drivers still agree."""
    with set_up.step("describe its GPU"):
        hosts, gpus = zip(*set_up.gather((_host(), _gpu(device, set_up.rank))), strict=True)
    with set_up.step("make a plan"):
        plan = None
        if set_up.rank == 0:
            request = Request(
                ranks=set_up.size,
                hosts=len(set(hosts)),
                allreduce=read_settings().allreduce,
                nccl_p2p_disabled=nccl_p2p_disabled(os.environ),
                custom_all_reduce_disabled=bool(config and config.parallel_config.disable_custom_all_reduce),
                dual_batch_overlap=bool(config and config.parallel_config.use_ubatching),
            )
            plan = make_plan(_wiring(gpus), request)
        chosen = set_up.gather(plan)[0]
    assert chosen is not None
    return chosen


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
