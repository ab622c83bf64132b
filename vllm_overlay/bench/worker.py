"""The worker of bench/server_pool.py, for stock vLLM too: it has no peer access, and may share a GPU."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import runtime
from triton.runtime.autotuner import Autotuner
from vllm.v1.worker import gpu_worker

from vllm_overlay.bench import nccl, profile
from vllm_overlay.bench.local_collectives import refuse_flashinfer_workspaces

_HOPPER_ROUTER = "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90"


class Worker(gpu_worker.Worker):
    def init_device(self) -> None:
        runtime.cudaIpcOpenMemHandle = lambda *_: (runtime.cudaError_t.cudaErrorPeerAccessUnsupported, 0)
        nccl.forbid_p2p_within_a_gpu()
        gpus, ranks = os.environ["POOL_GPUS"].split(), range(self.parallel_config.world_size_across_dp)
        self.parallel_config.assigned_physical_gpu_ids = [int(gpus[rank % len(gpus)]) for rank in ranks]
        wait_at("join")
        super().init_device()
        wait_at("load")

    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        if self.parallel_config.world_size_across_dp > len(os.environ["POOL_GPUS"].split()):
            narrow_router_clusters()

    def start_trace(self) -> None:
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def stop_trace(self) -> profile.Kernels:
        torch.cuda.synchronize()
        self._trace.stop()
        return profile.summarize(
            (event.name, event.time_range.start, event.time_range.end)
            for event in self._trace.events() or ()
            if event.device_type == torch.autograd.DeviceType.CUDA
        )


class QuickWorker(Worker):
    """Also leaves out what would keep a hybrid model from starting for minutes."""

    def init_device(self) -> None:
        super().init_device()
        # Stock Qwen3.5 would build FlashInfer's all-reduce, whatever the flags say.
        refuse_flashinfer_workspaces()
        skip_triton_autotune()

    def compile_or_warm_up_model(self) -> Any:
        return warm_up_between_gates(super().compile_or_warm_up_model)


def warm_up_between_gates(warm_up: Callable[[], Any]) -> Any:
    """Waits for this server's turn before overlap is timed, which ends a patched worker's warm-up."""
    startup: Any = sys.modules.get("vllm_overlay.worker.startup")
    if startup:
        begin_serving = startup.begin_serving

        def in_turn(worker: Any) -> None:
            wait_at("calibrate")
            begin_serving(worker)

        startup.begin_serving = in_turn
    result = warm_up()
    wait_at("calibrate")  # A stock worker has not been there yet.
    wait_at("serve")
    return result


def wait_at(gate: str) -> None:
    """Tells the pool that this rank has come so far, and waits to be let on."""
    path = Path(os.environ["POOL_GATES"], gate)
    path.with_suffix(f".{os.getpid()}").touch()
    while not path.exists():
        time.sleep(0.05)


def narrow_router_clusters() -> None:
    """Keeps the MoE router that vLLM has on Hopper to clusters of two SMs, for ranks that share a GPU.

    A wider cluster may find no room in a rank's share beside its own waiting collective. Under MPS no other
    rank's kernel starts meanwhile, so the collective waits for ever.
    """
    router: Any = sys.modules.get(_HOPPER_ROUTER)
    if router:
        pick = router._pick_config

        def narrowed(*sizes: int) -> tuple[int, ...]:
            *tile, split_k = pick(*sizes)
            return (*tile, min(split_k, 2))

        router._pick_config = narrowed


def skip_triton_autotune() -> None:
    """Takes one variant of each kernel. Linear attention would compile and time over a hundred."""

    def one_config(autotuner: Any, _: object) -> list[Any]:
        return [min(autotuner.configs, key=lambda config: (abs(config.num_warps - 4), config.num_stages))]

    Autotuner.prune_configs = one_config
