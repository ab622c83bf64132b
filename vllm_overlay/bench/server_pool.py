"""Several GPU servers at once, without peer access. They compile together, and autotune alone."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from vllm_overlay.bench import nccl
from vllm_overlay.bench.ranks import gpu_share, mps
from vllm_overlay.bench.server import START_SECONDS, VLLM, KeepLog, Server, running

WORKER = "vllm_overlay.bench.worker.Worker"
_TURN_SECONDS = 90
"""The others wait no longer for a server whose turn has begun."""
_FLAGS = (
    *("--distributed-executor-backend", "mp", "--max-num-seqs", "4", "--max-num-batched-tokens", "2048"),
    *(
        "--no-enable-prefix-caching",
        "--gpu-memory-utilization",
        "0.02",
        "--kv-cache-memory-bytes",
        str(256 << 20),
    ),
    *("--disable-custom-all-reduce", "--kernel-config.enable_cutedsl_warmup=false"),
    # FlashInfer's kernels for these would first have to be downloaded or compiled, for minutes.
    *("--moe-backend", "triton", "--gdn-prefill-backend", "triton", "--no-enable-flashinfer-autotune"),
)
_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "OMP_NUM_THREADS": "1",
    # For /collective_rpc, which reaches the worker's profiler.
    "VLLM_SERVER_DEV_MODE": "1",
    # The preflight would count the GPUs.
    "VLLM_OVERLAY_PREFLIGHT": "off",
    # Stock vLLM would meet in its peers' memory by these.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


@dataclass(frozen=True)
class Member:
    model: Path
    ranks: int
    """Of each replica."""
    stock: bool = False
    flags: tuple[str, ...] = ()
    """These follow the pool's own, and vLLM takes the last of a repeated flag."""
    variables: Mapping[str, str | None] = field(default_factory=dict)
    replicas: int = 1

    @property
    def world(self) -> int:
        return self.ranks * self.replicas


@contextmanager
def start(
    members: Mapping[str, Member],
    folder: Path,
    keep_log: KeepLog,
    worker: str = WORKER,
    progress: Callable[[str], object] = lambda _: None,
    timeout: float = START_SECONDS,
    calibrate_alone: bool = False,
) -> Iterator[dict[str, Server]]:
    """Yields a Server for each name, which may still be loading, or have failed to start.

    `calibrate_alone` also gives overlap's timing an idle GPU. The worker must then wait at its two gates.
    """
    with ExitStack() as stack:
        servers = {
            name: _launch(stack, member, folder / name, partial(keep_log, name), worker)
            for name, member in members.items()
        }

        @stack.callback
        def end_all_at_once() -> None:
            for server in servers.values():
                server.process.terminate()

        def await_gate(names: Iterable[str], gate: str, seconds: float) -> list[str]:
            """Gives the servers that live, and have not come in time."""
            deadline, late = time.monotonic() + seconds, []
            for name in names:
                while len(list((folder / name).glob(f"{gate}.*"))) < members[name].world:
                    if servers[name].process.poll() is not None:
                        break
                    if time.monotonic() > deadline:
                        late.append(name)
                        break
                    time.sleep(0.05)
            return late

        def open_gate(names: Iterable[str], gate: str) -> None:
            for name in names:
                (folder / name / gate).touch()

        def in_turns(first: str, last: str) -> None:
            """Lets each of our servers go from one gate to the next alone, and then all the others."""
            for name in await_gate(members, first, timeout):
                _give_up(servers[name], timeout)
            timed = [[name] for name, member in members.items() if member.world > 1 and not member.stock]
            for turn in (*timed, list(members)):
                open_gate(turn, first)
                await_gate(turn, last, min(timeout, _TURN_SECONDS))
            open_gate(members, last)

        in_turns("join", "load")  # The overlay times its algorithms as its ranks join.
        progress("the ranks have joined; loading and compiling")
        if calibrate_alone:
            in_turns("calibrate", "serve")
        yield servers


def flags_of(member: Member, worker: str) -> tuple[str, ...]:
    replicas = ("-dp", str(member.replicas), "--api-server-count", "1") if member.replicas > 1 else ()
    return ("-tp", str(member.ranks), *replicas, "--worker-cls", worker, *_FLAGS, *member.flags)


def nccl_transports(folder: Path, name: str) -> list[str]:
    return nccl.transports(str(folder / name / "nccl"))


def _give_up(server: Server, timeout: float) -> None:
    """Ends a server, so that the others wait for it only once, and says why in its log."""
    server.end()
    with server.log_path.open("a", encoding="utf-8") as log:
        print(f"\nTimeoutError: it was not ready within {timeout:g} s, and was ended.", file=log)


def _launch(
    stack: ExitStack, member: Member, folder: Path, keep_log: Callable[[str], object], worker: str
) -> Server:
    (folder / "nccl").mkdir(parents=True)
    visible = [str(torch.cuda._get_nvml_device_index(gpu)) for gpu in range(torch.cuda.device_count())]
    shared = member.world > len(visible)
    variables = os.environ | _VARIABLES | nccl.variables(str(folder / "nccl"), shared)
    if shared:
        # Under one daemon, one server's waiting kernels would keep out another's.
        variables |= (stack.enter_context(mps()) or {}) | gpu_share(member.world, len(visible))
    own = {"POOL_GATES": folder, "POOL_GPUS": " ".join(visible)}
    environ = {**variables, **own, **member.variables}
    return stack.enter_context(
        running((*VLLM, member.model), flags_of(member, worker), environ, member.stock, keep_log)
    )
