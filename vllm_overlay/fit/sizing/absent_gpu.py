"""Lets vLLM configure and build a model for a GPU that this process does not have, or must not touch.

For a process that ends once the sizes are read: nothing here is undone.
"""

import collections
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from vllm_overlay.machine.cards import shares_host_memory
from vllm_overlay.machine.model import Gpu

# They link to the driver's library. Building a model names their kernels but never runs one.
_EXTENSIONS = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
# What vLLM's extension answers when asked for a CUTLASS kernel, by compute capability.
_CUTLASS_FROM = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}
_BEARING_ON_SIZES = ("VLLM_PP_LAYER_PARTITION", "VLLM_OVERLAY_PADDING")
_gpu: dict[str, Any] = {}


def describe(gpu: Gpu) -> None:
    """Sets the GPU by which vLLM will pick batch sizes, back ends and layouts. The default is Hopper."""
    _gpu.update(
        name=gpu.name or "", memory_bytes=gpu.memory_bytes, capability=gpu.compute_capability or (9, 0)
    )
    # As FlashInfer is imported, the CUTLASS DSL would otherwise start the driver to ask.
    major, minor = _gpu["capability"]
    os.environ["CUTE_DSL_ARCH"] = f"sm_{major}{minor}{'a' * (major >= 9)}"
    # The one choice of a kernel that vLLM makes as it is imported.
    cutlass: Any = sys.modules.get("vllm.model_executor.kernels.linear.scaled_mm.cutlass")
    if cutlass and is_installed():
        cutlass.CUTLASS_BLOCK_FP8_SUPPORTED = _gpu["capability"] >= (9, 0)


@functools.cache
def install() -> None:
    """Makes that GPU vLLM's platform. Call it before anything imports vLLM."""
    os.environ["VLLM_TARGET_DEVICE"] = "cuda"
    sys.modules.update({name: ModuleType(name) for name in _EXTENSIONS})

    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class AbsentGpu(CudaPlatformBase):
        get_device_name = classmethod(lambda *_, **__: _gpu["name"])
        get_device_total_memory = classmethod(lambda *_, **__: _gpu["memory_bytes"])
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(*_gpu["capability"]))
        device_count = classmethod(lambda *_: 1 << 16)
        is_cumem_allocator_available = classmethod(lambda *_: True)
        is_fully_connected = classmethod(lambda *_, **__: False)

    vllm.platforms.current_platform = AbsentGpu()
    _name_every_kernel()
    answer_for_the_driver()


def enter(gpu: Gpu, variables: Mapping[str, str], scratch: Path, here: bool) -> None:
    """Turns this process into one that sizes for that GPU, under the variables that its server would have."""
    os.environ.update({name: variables[name] for name in _BEARING_ON_SIZES if name in variables})
    # What vLLM learns of a model class without the real GPU must not reach the server through its cache.
    os.environ.update(VLLM_CACHE_ROOT=str(scratch / "cache"), CUDA_VISIBLE_DEVICES="")
    if not here:  # As in the image.
        os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
    describe(gpu)
    install()


def is_installed() -> bool:
    return bool(install.cache_info().currsize)


def answer_for_the_driver() -> None:
    """Answers torch's questions about the GPU, so that CUDA does not start. Call it after `describe`."""
    import torch

    def properties(_device: object = None) -> SimpleNamespace:
        major, minor = _gpu["capability"]
        return SimpleNamespace(
            name=_gpu["name"],
            major=major,
            minor=minor,
            total_memory=_gpu["memory_bytes"],
            multi_processor_count=128,
            is_integrated=shares_host_memory(_gpu["name"]),
        )

    # torch's get_device_name and get_device_capability, and vLLM's platform, all read this.
    torch.cuda.get_device_properties = properties  # type: ignore[assignment]


def _name_every_kernel() -> None:
    """Stands in for vLLM's kernels. One that vLLM gives a shape function returns a tensor of that shape."""
    import torch

    kernels = collections.defaultdict[str, Any](mock.MagicMock)
    for name, least in _CUTLASS_FROM.items():
        kernels[name].side_effect = least.__le__
    for namespace in (torch.ops._C, torch.ops._moe_C):
        lookup = staticmethod(kernels.__getitem__)
        namespace.__class__ = type("AnyKernel", (type(namespace),), {"__getattr__": lookup})

    # torch refuses a shape function for a kernel that is not there.
    register_fake = torch.library.register_fake

    def register_if_real(op: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(op, str) and op.startswith(("_C::", "_moe_C::"))):
            return register_fake(op, *args, **kwargs)

        def register(function: Any) -> Any:
            kernels[op.partition("::")[2]].side_effect = function
            return function

        return register

    torch.library.register_fake = register_if_real
