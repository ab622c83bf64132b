"""vLLM's GPU worker on a shared GPU, told that it is on case 5's machine.

With PEERS_FAILING_RANK it is on one with an NVSwitch, where FlashInfer meets case 2's error on that rank.
"""

import os
from dataclasses import replace
from unittest import mock

import torch
from cuda.bindings import driver
from vllm.platforms import current_platform

from tests.serving import worker
from tests.support.fake_nvml import make_machine
from vllm_overlay.p2p.hooks import discovery


class Worker(worker.Worker):
    def init_device(self):
        ranks = self.parallel_config.world_size
        if failing := os.environ.get("PEERS_FAILING_RANK"):
            machine = make_machine(ranks, islands=[range(ranks)], nvswitch=True, name="NVIDIA H100")
            # One GPU can be neither a multicast team nor its own NVLink peer.
            driver.cuMulticastCreate = invalid_device
            current_platform.is_fully_connected = lambda _: False
            if self.rank == int(failing):
                driver.cuMemSetAccess = invalid_device
        else:
            machine = replace(make_machine(ranks, p2p=True, name="NVIDIA GeForce RTX 5090"), p2p_forced=True)
        discovery.read_machine, discovery._gpu = lambda: machine, lambda _, rank: machine.gpus[rank]
        super().init_device()

    def sleep(self, level=1):
        # vLLM asserts that the GPU's free memory has not shrunk, which other servers on it decide.
        memory = torch.accelerator.get_memory_info()
        with mock.patch.object(torch.accelerator, "get_memory_info", lambda *_: memory):
            super().sleep(level)


def invalid_device(*_):
    return (driver.CUresult.CUDA_ERROR_INVALID_DEVICE,)
