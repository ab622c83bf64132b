"""Builds one rank's model as vLLM would, on torch's meta device: every shape, no memory, no peers.

For a process that ends once the sizes are read: it leaves vLLM's caches full of tensors without data.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.offloader.base import BaseOffloader, set_offloader
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

META = torch.device("meta")
_RANDOM_FILLS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)


class LayerRecorder(BaseOffloader):
    """Notes the modules that vLLM offers to an offloader, with their name prefixes, in order."""

    supports_tower_offload = True

    def __init__(self) -> None:
        self.offered: list[tuple[str, nn.Module]] = []

    def wrap_modules(self, modules_generator: Iterable[nn.Module], prefix: str = "") -> list[nn.Module]:
        modules = list(modules_generator)
        self.offered += [(prefix, module) for module in modules]
        return modules


class NoDevice(TorchFunctionMode):
    """Sends to the meta device even the tensors that ask for a GPU by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _RANDOM_FILLS:  # A fifth of a build's time, for tensors without data.
            return kwargs["tensor"]
        if func is torch.Tensor.cuda:
            return args[0].to(META)
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to:
            args = tuple(META if _is_gpu(value) else value for value in args)
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = META
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def _is_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _group(size: int, rank: int = 0) -> Any:
    """A group that knows its size and has no connections."""
    group = object.__new__(parallel_state.GroupCoordinator)
    shape = SimpleNamespace(size=lambda: size, rank=lambda: rank)
    vars(group).update(
        world_size=size,
        ranks=list(range(size)),
        rank=rank,
        rank_in_group=rank,
        local_rank=0,
        unique_name="dry",
        device=META,
        cpu_group=shape,
        device_group=shape,
        device_communicator=None,
    )
    return group


@contextmanager
def as_rank(config: VllmConfig, stage: int) -> Iterator[None]:
    """Poses as a pipeline stage's first rank, which holds the most where experts do not split evenly."""
    parallel = config.parallel_config
    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    prefill = parallel.prefill_context_parallel_size
    groups = {
        "_WORLD": _group(parallel.world_size * data),
        "_TP": _group(tensor),
        "_ETP": _group(tensor),
        "_PP": _group(parallel.pipeline_parallel_size, stage),
        "_PP_SINGLE_STAGE": _group(1) if parallel.pipeline_parallel_size > 1 else None,
        "_DP": _group(data),
        "_DCP": _group(parallel.decode_context_parallel_size),
        "_PCP": _group(prefill),
        "_EP": _group(tensor * data * prefill),
        "_EPLB": _group(tensor * data * prefill),
        "_NODE_COUNT": 1,
    }
    config.compilation_config.static_forward_context.clear()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(parallel_state, **groups))
        for module in (torch, torch.cuda):
            stack.enter_context(mock.patch.multiple(module, Stream=mock.MagicMock, Event=mock.MagicMock))
        stack.enter_context(mock.patch.multiple(torch.cuda, current_device=lambda: 0))
        stack.enter_context(mock.patch.multiple(torch.accelerator, current_device_index=lambda: 0))
        # It takes seconds to import the CUTLASS DSL, for a kernel that will not run.
        stack.enter_context(mock.patch.object(GateLinear, "_register_sm90_bf16x3_warmup"))
        stack.enter_context(mock.patch.object(loading, "record_metadata_for_reloading", lambda _: None))
        stack.enter_context(mock.patch.object(deep_gemm, "_apply_pdl"))  # It would start the driver.
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        init_workspace_manager(META)
        yield


def build(config: VllmConfig, model_config: Any) -> tuple[nn.Module, LayerRecorder]:
    """Builds the model, and notes the layers that could be offloaded. Call it inside `as_rank`."""
    recorder = LayerRecorder()
    set_offloader(recorder)
    with META, NoDevice():
        return loading.initialize_model(config, model_config=model_config), recorder


def build_draft(config: VllmConfig) -> nn.Module:
    """Builds the draft model. Call it inside `as_rank`, after `build`."""
    speculative = config.speculative_config
    prefix = "draft_model" if speculative.method == "draft_model" else ""
    with parallel_state.single_pp_stage(), META, NoDevice():
        return loading.initialize_model(
            speculative.apply_draft_overrides(config),
            model_config=speculative.draft_model_config,
            prefix=prefix,
        )


def output_width(linear: Any) -> int:
    """The values that one token has on this rank after a linear layer, vLLM's or torch's."""
    return int(
        getattr(linear, "output_size_per_partition", 0) or _width(linear, "output_size", "out_features")
    )


def input_width(linear: Any) -> int:
    return int(getattr(linear, "input_size_per_partition", 0) or _width(linear, "input_size", "in_features"))


def _width(linear: Any, ours: str, torchs: str) -> int:
    return int(getattr(linear, torchs if isinstance(linear, nn.Linear) else ours))
