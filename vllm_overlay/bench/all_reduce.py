"""Times our all-reduce beside NCCL's, in the same processes."""

import datetime
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from vllm_overlay import __version__
from vllm_overlay.bench import nccl
from vllm_overlay.bench.ranks import RankFailed, gpu_share, mps, run_ranks
from vllm_overlay.comm import device as gpu
from vllm_overlay.comm import reference
from vllm_overlay.comm.mailboxes import METHODS
from vllm_overlay.comm.timing import time_call
from vllm_overlay.comm.tuned import Options, TunedPath
from vllm_overlay.comm.vote import SetUp, Vote
from vllm_overlay.errors import OverlayError
from vllm_overlay.kernels.layout import inbox_bytes
from vllm_overlay.machine.live import read_machine
from vllm_overlay.plan.table import NCCL

_DTYPE = torch.bfloat16
_DEADLINE = 30.0
_TIMEOUT = 900.0
_REPLAYS = 9


def benchmark(
    rank_counts: Sequence[int] | None, sizes: Sequence[int], progress: Callable[[str], None]
) -> dict[str, Any]:
    gpus = torch.cuda.device_count()
    if not gpus:
        raise OverlayError("found no GPU that CUDA can use. `vllm-overlay doctor` may say why.")
    rank_counts = rank_counts or [ranks for ranks in (2, 4, 8) if ranks <= gpus or gpus == 1]
    shared = max(rank_counts) > gpus
    groups, rows = [], []
    with mps() if shared else nullcontext({}) as service:
        if service is None:
            raise OverlayError(
                f"{max(rank_counts)} ranks on {gpus} GPU(s) would take turns, which says nothing of speed. "
                "Install nvidia-cuda-mps-control, or ask for fewer with --ranks."
            )
        for ranks in rank_counts:
            progress(f"timing {ranks} ranks")
            with tempfile.TemporaryDirectory() as logs:
                environ = nccl.variables(logs, ranks > gpus)
                if ranks > gpus:
                    environ |= service | gpu_share(ranks, gpus)
                group, own_rows = run_ranks(partial(_rank, sizes, gpus), ranks, environ, _TIMEOUT)[0]
                groups.append(group | {"nccl_transports": nccl.transports(logs)})
            rows += own_rows
    return {
        "date": datetime.date.today().isoformat(),
        "version": __version__,
        "machine": describe_machine(),
        "shared_gpu": shared,
        "dtype": "bfloat16",
        "groups": groups,
        "rows": rows,
    }


def describe_machine() -> dict[str, Any]:
    machine = read_machine()
    return {
        "gpus": [card.name for card in machine.gpus],
        "pcie_widths": [card.pcie_width for card in machine.gpus],
        "driver": machine.driver_version,
        "virtual_machine": machine.host.virtual_machine,
        "torch": torch.__version__,
    }


def _rank(
    sizes: Sequence[int], gpus: int, group: dist.ProcessGroup
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    ranks = group.size()
    device = torch.device("cuda", group.rank() % gpus)
    torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.zeros(1, device=device)
    with closing(nccl.Nccl(group, ranks > gpus)) as rival, closing(Vote(group)) as vote:
        # A server has used NCCL once before our start-up begins.
        rival.all_reduce(*torch.zeros(2, 8, device=device))
        options = Options(device, range(ranks), _DEADLINE, rival.all_reduce)
        path = vote.set_up("the host all-reduce", partial(TunedPath, options))
        rows = path and vote.set_up("a benchmark", partial(_measure, path, rival, sizes))
        if not path or not rows:
            raise RankFailed("; ".join(map(str, vote.failures.values())))
        return {
            "ranks": ranks,
            "shared_gpu": ranks > gpus,
            "nccl": rival.version,
            "plan": str(path.table),
            "start_up_seconds": round(path.seconds_to_start, 2),
            "host_bytes_per_rank": inbox_bytes(ranks),
        }, rows


def _measure(path: TunedPath, rival: nccl.Nccl, sizes: Sequence[int], set_up: SetUp) -> list[dict[str, Any]]:
    device, rows = path.mailboxes.device, []
    with gpu.side_stream(device), set_up.step("time the all-reduce"):
        for size in sizes:
            # Small whole numbers, whose sum every order of adding gets exactly.
            pattern = torch.arange(size // _DTYPE.itemsize, dtype=torch.int32, device=device) % 13
            source = (pattern + set_up.rank).to(_DTYPE)
            expected = (pattern * set_up.size + sum(range(set_up.size))).to(_DTYPE)
            routes = {
                method.replace("_", "-"): partial(path.mailboxes.all_reduce, method) for method in METHODS
            }
            times = {}
            for name, route in {**routes, NCCL: rival.all_reduce}.items():
                result = torch.full_like(source, torch.nan)
                calls = max(2, min(100, (16 << 20) // size))
                times[name] = time_call(set_up, partial(route, source, result), calls, _REPLAYS)
                path.control.check()
                if wrong := reference.count_differences(result, expected):
                    raise ArithmeticError(f"{name} got {wrong} values wrong at {size} bytes")
            chosen = path.table.route(size)
            method = chosen if chosen in routes else min(routes, key=times.__getitem__)
            rows.append(
                {
                    "ranks": set_up.size,
                    "bytes": size,
                    "overlay_us": round(times[method], 2),
                    "nccl_us": round(times[NCCL], 2),
                    "method": method,
                    "chosen": chosen != NCCL,
                }
            )
    return rows
