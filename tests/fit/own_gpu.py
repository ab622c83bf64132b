"""For --worker-extension-cls: a rank on a shared GPU reads its memory as if it had the GPU alone."""

import os

import torch
from vllm.third_party import pynvml

_memory_info = torch.accelerator.get_memory_info


def _own_memory_info(device=None):
    """The total, less what the driver counts for this process."""
    _, total = _memory_info(device)
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(torch.cuda._get_nvml_device_index(device))
    used = {each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    assert os.getpid() in used, "NVML does not list this process. Start the container with --pid host."
    return total - used[os.getpid()], total


class Extension:
    """vLLM imports this before it first reads the memory, but calls it only afterwards."""


torch.accelerator.get_memory_info = _own_memory_info
