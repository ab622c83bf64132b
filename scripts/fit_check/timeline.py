"""Notes the GPU's and torch's memory after each step of a worker's start, to show which estimate is off."""

import functools
import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

MIB = 1 << 20
STEPS = {
    gpu_worker.Worker: (
        "init_device",
        "load_model",
        "determine_available_memory",
        "initialize_from_config",
        "compile_or_warm_up_model",
    ),
    GPUModelRunner: ("profile_run", "capture_model"),
    gpu_worker: ("kernel_warmup", "warmup_kernels", "run_kv_cache_sizing_warmup"),
}


def record(path: Path) -> None:
    """Adds a line of JSON as each step ends, so that a start that is cut short still leaves its part."""
    began = time.monotonic()

    def noted(name: str, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def run(first: Any, *args: Any, **kwargs: Any) -> Any:
            result = step(first, *args, **kwargs)
            line = {"after": name, "seconds": round(time.monotonic() - began, 1)}
            try:
                line |= _mebibytes(getattr(first, "model_runner", first))
            except Exception as error:
                line["error"] = repr(error)
            with path.open("a") as file:
                print(json.dumps(line), file=file)
            return result

        return run

    for owner, names in STEPS.items():
        for name in names:
            setattr(owner, name, noted(name, getattr(owner, name)))


def _mebibytes(runner: Any) -> dict[str, Any]:
    free, total = torch.cuda.mem_get_info()
    stats = torch.cuda.memory_stats()
    cache = getattr(runner, "extensible_kv_cache", None)
    sizes = {"gpu_used": total - free}
    for kind in ("allocated", "reserved"):
        sizes |= {f"{kind}_{when}": stats.get(f"{kind}_bytes.all.{when}", 0) for when in ("current", "peak")}
    for name in ("physical_bytes", "reserved_headroom_bytes", "torch_reserve_growth_bytes"):
        sizes[f"kv_{name.removesuffix('_bytes')}"] = getattr(cache, name, 0)
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    held = Counter(round(block["size"] / MIB) for block in blocks if block["state"] == "active_allocated")
    tensors = " ".join(f"{count}x{size}" for size, count in sorted(held.items(), reverse=True) if size >= 8)
    return {name: round(size / MIB) for name, size in sizes.items()} | {"tensors": tensors}
