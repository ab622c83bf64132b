"""Several GPU servers at once. They compile side by side, and do everything that is timed alone."""

import os
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.support.server import START_SECONDS, launch
from vllm_overlay.bench import nccl
from vllm_overlay.bench.ranks import gpu_share, mps

_FLAGS = (
    *("--distributed-executor-backend", "mp", "--worker-cls", "tests.serving.worker.Worker"),
    *("--max-num-seqs", "4", "--max-num-batched-tokens", "2048", "--no-enable-prefix-caching"),
    *("--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(256 << 20)),
    *("--disable-custom-all-reduce", "--kernel-config.enable_cutedsl_warmup=false"),
)
_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "OMP_NUM_THREADS": "1",
    # The preflight would count the GPUs.
    "VLLM_OVERLAY_PREFLIGHT": "warn",
    # Stock vLLM would meet in a shared GPU's memory by these.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


@dataclass(frozen=True)
class Member:
    model: Path
    ranks: int
    stock: bool = False
    flags: tuple = ()
    variables: dict = field(default_factory=dict)


@contextmanager
def start(members: dict, folder: Path):
    """Yields a Server for each name. One that failed to start raises in its `wait_until_ready`."""
    with ExitStack() as stack:
        servers = {name: _launch(stack, member, folder / name) for name, member in members.items()}

        def await_gate(name, gate):
            deadline = time.monotonic() + START_SECONDS
            while len(list((folder / name).glob(f"{gate}.*"))) < members[name].ranks:
                if servers[name].process.poll() is not None or time.monotonic() > deadline:
                    return
                time.sleep(0.05)

        for name in members:
            await_gate(name, "join")
        # The overlay times its all-reduce as its ranks join.
        timed = [[name] for name, member in members.items() if member.ranks > 1 and not member.stock]
        for turn in (*timed, list(members)):
            for name in turn:
                (folder / name / "join").touch()
            for name in turn:
                await_gate(name, "load")
        for name in members:
            (folder / name / "load").touch()
        yield servers
        for server in servers.values():
            server.process.terminate()


def nccl_transports(folder: Path, name: str):
    return nccl.transports(str(folder / name / "nccl"))


def _launch(stack, member, folder):
    (folder / "nccl").mkdir(parents=True)
    visible = [str(torch.cuda._get_nvml_device_index(gpu)) for gpu in range(torch.cuda.device_count())]
    shared = member.ranks > len(visible)
    variables = _VARIABLES | nccl.variables(str(folder / "nccl"), shared)
    if shared:
        # Under one daemon, one server's waiting kernels would keep out another's.
        variables |= (stack.enter_context(mps()) or {}) | gpu_share(member.ranks, len(visible))
    variables |= {
        "FLEET_GATES": folder,
        "FLEET_GPUS": " ".join(visible),
        "VLLM_CACHE_ROOT": folder.parent / "cache",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
    }
    flags = ("-tp", member.ranks, *_FLAGS, *member.flags)
    return stack.enter_context(
        launch(member.model, *flags, env=variables | member.variables, stock=member.stock, small=False)
    )
