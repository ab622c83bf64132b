"""Starts the workloads' servers in the pool, as many at once as the GPUs and the host hold."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vllm_overlay.bench import profile, server_pool, sides, workloads
from vllm_overlay.bench.all_reduce import choose_rank_counts
from vllm_overlay.bench.server import START_SECONDS, KeepLog, Server
from vllm_overlay.bench.trial import Selection, Trial, trials_of
from vllm_overlay.machine.live import read_machine
from vllm_overlay.machine.visible import visible_positions
from vllm_overlay.utils.sizes import GIB, cdiv, size_text

WORKER = "vllm_overlay.bench.worker.QuickWorker"
_HOST_BYTES_A_PROCESS = 5 * GIB // 2
_PROFILED_PROMPT = 8000
_VARIABLES = {
    # Stock's decode context parallelism would meet in its peers' memory by these.
    "VLLM_USE_DIRECT_DCP_A2A": "0",
    "VLLM_USE_DIRECT_DCP_Q_GATHER": "0",
    "VLLM_USE_DIRECT_DCP_KV_GATHER": "0",
    # FlashInfer's sampler would first have to be downloaded or compiled.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


@dataclass(frozen=True)
class Room:
    gpus: int
    gpu_bytes: float
    """What is free on the fullest GPU."""
    host_bytes: float


def room_here() -> Room:
    machine = read_machine()
    free = (machine.gpus[position].free_bytes for position in visible_positions(machine, os.environ) or ())
    host = (machine.host.memory_bytes, machine.host.memory_limit_bytes)
    least = (min(filter(None, sizes), default=math.inf) for sizes in (free, host))
    return Room(torch.cuda.device_count(), *least)


class DummyServers:
    """The chosen workloads, with dummy weights and no peer access."""

    timeout: float = START_SECONDS
    model: str | None = None
    dtype = "bfloat16"

    def __init__(self, selection: Selection, room: Room) -> None:
        self._room = room
        self._workloads = {
            replace(workload.case, shared_gpu=workload.ranks > room.gpus): workload
            for workload in workloads.choose(selection, room.gpus)
        }
        self.trials = [
            trial
            for case, workload in self._workloads.items()
            for trial in trials_of(case, selection.sides)
            if (workload.takes_dbo or trial.side != sides.DBO)
            and not (case.eager and trial.side == sides.LIMIT)
        ]
        for trial in self.trials:
            if (needed := self._gpu_bytes(trial)) > room.gpu_bytes:
                trial.failure = (
                    f"It needs {size_text(needed)} of a GPU that has {size_text(room.gpu_bytes)} free. "
                    f"Ask for fewer --layers than {trial.case.layers}."
                )

    @classmethod
    def here(cls, selection: Selection) -> "DummyServers":
        """Raises OverlayError unless this machine can run the ranks at the same moment."""
        servers = cls(selection, room_here())
        choose_rank_counts([case.ranks for case in servers._workloads])
        return servers

    def waves(self, together: bool) -> list[list[Trial]]:
        waves: list[list[Trial]] = []
        for trial in (trial for trial in self.trials if not trial.failure):
            wave = next((wave for wave in waves if together and self._fit([*wave, trial])), None)
            if wave is None:
                waves.append([trial])
            else:
                wave.append(trial)
        return waves

    @contextmanager
    def start(
        self, wave: Sequence[Trial], folder: Path, progress: Callable[[str], None], keep_log: KeepLog
    ) -> Iterator[dict[str, Server]]:
        members = {trial.name: self.member(trial, folder) for trial in wave}
        with server_pool.start(
            members, folder, keep_log, WORKER, progress, self.timeout, calibrate_alone=True
        ) as servers:
            yield servers

    def member(self, trial: Trial, folder: Path) -> server_pool.Member:
        workload, model = self._workloads[trial.case], folder / "models" / trial.case.name
        model.mkdir(parents=True, exist_ok=True)
        (model / "config.json").write_text(json.dumps(workload.config))
        caches = {
            # Servers that compile into one cache at once would read each other's half-written files.
            "VLLM_CACHE_ROOT": str(folder / trial.name / "cache"),
            "VLLM_OVERLAY_CACHE": None if trial.side.stock else str(folder / "kernels"),
        }
        variables = {**_VARIABLES, **trial.side.variables, **caches, **self._for_a_shared_gpu(trial)}
        flags = (*workload.flags, *trial.side.flags)
        return server_pool.Member(
            model, workload.shards, trial.side.stock, flags, variables, trial.case.replicas
        )

    def inspect(self, trial: Trial, server: Server, folder: Path) -> Iterator[tuple[str, Any]]:
        """Yields NCCL's transports, and the profiles of decode steps and of a prompt."""
        if trial.side == sides.STOCK:
            yield "nccl_transports", server_pool.nccl_transports(folder, trial.name)
        if trial.requests and not trial.case.eager:
            kernels = profile.kernels_in_a_step(server, trial.case.tokens_a_step)
            yield f"{trial.side.name}_step_ms", profile.step_milliseconds(kernels)
            yield f"{trial.side.name}_kernels", profile.costliest(kernels)
        if (requests := max(trial.decode, default=0)) > 1 and not trial.case.eager:
            kernels = profile.kernels_in_a_step(server, trial.case.tokens_a_step, requests)
            yield "profiled_batch_requests", requests
            yield f"{trial.side.name}_batch_ms", profile.step_milliseconds(kernels)
            yield f"{trial.side.name}_batch_kernels", profile.costliest(kernels)
        if tokens := max((each for each in trial.first_token if each <= _PROFILED_PROMPT), default=0):
            kernels = profile.kernels_in_a_request(server, tokens, 1)
            yield "profiled_prompt_tokens", tokens
            yield f"{trial.side.name}_prompt_ms", profile.step_milliseconds(kernels)
            yield f"{trial.side.name}_prompt_kernels", profile.costliest(kernels)

    def _for_a_shared_gpu(self, trial: Trial) -> dict[str, str]:
        """Keeps a side's kernels within a rank's share of the SMs: 14 for one of 8 ranks on an H200."""
        sharers = self._sharers(trial)
        if sharers > 4 and not trial.side.stock and not trial.case.prompts:
            # A GEMM's wide clusters could stall overlap's trial there, and no timed step would run in halves.
            return {"VLLM_OVERLAY_OVERLAP": "off"}
        if sharers > 1 and trial.side == sides.DBO:
            return {"VLLM_DBO_COMM_SMS": "8"}
        if sharers > 1 and trial.side == sides.TUNED:
            return dict.fromkeys(("NCCL_MIN_NCHANNELS", "NCCL_MAX_CTAS"), "16" if sharers <= 4 else "12")
        return {}

    def _fit(self, wave: Sequence[Trial]) -> bool:
        processes = sum(trial.case.ranks + trial.case.replicas + 1 for trial in wave)
        on_the_host = processes * _HOST_BYTES_A_PROCESS <= self._room.host_bytes
        return on_the_host and sum(map(self._gpu_bytes, wave)) <= self._room.gpu_bytes

    def _gpu_bytes(self, trial: Trial) -> int:
        return self._sharers(trial) * self._workloads[trial.case].bytes_a_rank

    def _sharers(self, trial: Trial) -> int:
        return cdiv(trial.case.ranks, max(self._room.gpus, 1))
