"""Times our collectives beside stock vLLM's, in the same processes."""

import datetime
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from vllm_overlay import __version__
from vllm_overlay.bench import limits, nccl
from vllm_overlay.bench.ranks import RankFailed, gpu_share, mps, run_ranks
from vllm_overlay.collectives.algorithms.algorithm import LARGE_BYTES
from vllm_overlay.collectives.algorithms.copy_engine import STAGING_BYTES
from vllm_overlay.collectives.autotune.set_up import Options, build_communicator, nccl_baselines
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.collectives.ops.collective import POLL_DELAYS, Shapes
from vllm_overlay.collectives.runtime.layout import INBOX_BYTES
from vllm_overlay.distributed.vote import SetUp, Vote
from vllm_overlay.errors import OverlayError
from vllm_overlay.machine.live import read_machine
from vllm_overlay.utils import device as gpu

_DEADLINE = 120.0
_TIMEOUT = 900.0
_PRELOAD = ("vllm.distributed", "vllm.model_executor.layers.layernorm")
"""Imported once for all ranks. Neither starts CUDA."""
_Q, _K = 6144, 1024
"""MiniMax-M2's widths, over all ranks."""

Measured = dict[str, list[dict[str, Any]]]
"""One group's part of each of the report's lists."""


def benchmark(
    rank_counts: Sequence[int] | None,
    sizes: Sequence[int],
    island_size: int | None,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    gpus, rank_counts = torch.cuda.device_count(), choose_rank_counts(rank_counts)
    measured: Measured = {"groups": [], "rows": [], "int8_rows": [], "other_rows": []}
    with ExitStack() as stack:
        service = (max(rank_counts) > gpus and stack.enter_context(mps())) or {}
        for ranks in rank_counts:
            progress(f"timing {ranks} ranks")
            with tempfile.TemporaryDirectory() as logs:
                environ = nccl.variables(logs, ranks > gpus)
                if ranks > gpus:
                    environ |= service | gpu_share(ranks, gpus)
                work = partial(_rank, sizes, gpus, island_size)
                part = run_ranks(work, ranks, environ, _TIMEOUT, preload=_PRELOAD)[0]
                part["groups"][0]["nccl_transports"] = nccl.transports(logs)
            for key, entries in part.items():
                measured[key] += entries
    return describe_run(rank_counts) | {"island_size": island_size} | measured


def choose_rank_counts(wanted: Sequence[int] | None) -> list[int]:
    gpus = torch.cuda.device_count()
    if not gpus:
        raise OverlayError("found no GPU that CUDA can use. `vllm-overlay doctor` may say why.")
    counts = sorted(set(wanted or [ranks for ranks in (2, 4, 8) if ranks <= gpus or gpus == 1]))
    if counts[-1] > gpus:
        with mps() as service:
            if service is None:
                raise OverlayError(
                    f"{counts[-1]} ranks on {gpus} GPU(s) would take turns, which says nothing of speed. "
                    "Install nvidia-cuda-mps-control, or ask for fewer with --ranks."
                )
    return counts


def describe_run(rank_counts: Sequence[int]) -> dict[str, Any]:
    machine = read_machine()
    return {
        "date": datetime.date.today().isoformat(),
        "version": __version__,
        "machine": {
            "gpus": [card.name for card in machine.gpus],
            "pcie_widths": [card.pcie_width for card in machine.gpus],
            "driver": machine.driver_version,
            "virtual_machine": machine.host.virtual_machine,
            "torch": torch.__version__,
        },
        "shared_gpu": max(rank_counts) > torch.cuda.device_count(),
        "dtype": "bfloat16",
    }


def _rank(sizes: Sequence[int], gpus: int, island_size: int | None, group: dist.ProcessGroup) -> Measured:
    # Only the ranks need vLLM.
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

    ranks = group.size()
    device = torch.device("cuda", group.rank() % gpus)
    torch.cuda.set_device(device)
    torch.set_num_threads(1)
    if ranks > gpus:
        nccl.forbid_p2p_within_a_gpu()
    pynccl = PyNcclCommunicator(group, device)
    if pynccl.disabled:
        raise OverlayError("vLLM cannot use NCCL. Check VLLM_NCCL_SO_PATH, and unset VLLM_DISABLE_PYNCCL.")
    with ExitStack() as stack:
        stack.callback(pynccl.destroy)
        vote, names = stack.enter_context(closing(Vote(group))), list(range(ranks))
        shapes = Shapes(qk_widths=(_Q // ranks, _K // ranks) if _K % ranks == 0 else None)
        islands = [names[first:][:island_size] for first in names[::island_size]] if island_size else []
        baselines = nccl_baselines(pynccl, group)
        options = Options(device, names, _DEADLINE, shapes, baselines, islands=islands, cached=False)
        host = vote.set_up("the host all-reduce", partial(build_communicator, options))
        measured = host and vote.set_up("a benchmark", partial(_measure, host, options, sizes))
        int8 = vote.set_up("the int8 wire's benchmark", partial(_measure_int8, options, sizes))
        if not measured or not int8:
            raise RankFailed("; ".join(map(str, vote.failures.values())))
        version = "{}.{}.{}".format(*(pynccl.nccl_version // unit % 100 for unit in (10_000, 100, 1)))
        measured["groups"][0].update(ranks=ranks, shared_gpu=ranks > gpus, nccl=version)
        return measured | int8


def _measure(host: HostCommunicator, options: Options, sizes: Sequence[int], set_up: SetUp) -> Measured:
    from vllm_overlay.bench import rows  # imports vLLM, which only the ranks need

    with gpu.side_stream(options.device), set_up.step("time the collectives"):
        group = {
            "plan": {collective: str(table) for collective, table in host.tables.items()},
            "start_up_seconds": round(host.seconds_to_start, 2),
            "host_bytes_per_rank": INBOX_BYTES + STAGING_BYTES,
            "trip_us": limits.trip_microseconds(set_up, host.mailboxes, POLL_DELAYS[:5]),
            "norm_us": limits.norm_microseconds(set_up, host.mailboxes, options.shapes),
            "gigabytes_a_second": limits.gigabytes_a_second(set_up, options.device),
        }
        others = rows.other_rows(set_up, host, options) + rows.lamport_rows(set_up, host, options)
        sums = rows.all_reduce_rows(set_up, host, options, sizes)
        return {"groups": [group], "rows": sums, "other_rows": others}


def _measure_int8(options: Options, sizes: Sequence[int], set_up: SetUp) -> Measured:
    """Times the large sizes again, on the communicator that VLLM_OVERLAY_WIRE=int8 gives a server."""
    from vllm_overlay.bench import rows

    if not (large := [size for size in sizes if size >= LARGE_BYTES]):
        return {"int8_rows": []}
    host = build_communicator(replace(options, wire="int8"), set_up)
    with gpu.side_stream(options.device), set_up.step("time the collectives"):
        return {"int8_rows": rows.all_reduce_rows(set_up, host, options, large)}
