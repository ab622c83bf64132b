"""What a rank of the benchmark times: each collective, as a server would run it, beside stock."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from vllm_overlay.bench import stock_norms
from vllm_overlay.collectives.algorithms.algorithm import Algorithm, Run
from vllm_overlay.collectives.autotune import self_test
from vllm_overlay.collectives.autotune.set_up import Options
from vllm_overlay.collectives.autotune.timing import time_calls
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.collectives.ops.add_norm import ADD_NORM
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.ops.collective import Collective
from vllm_overlay.collectives.ops.gather_scatter import ALL_GATHER, REDUCE_SCATTER
from vllm_overlay.collectives.ops.qk_norm import QK_NORM
from vllm_overlay.distributed.vote import SetUp
from vllm_overlay.p2p.lamport_workspace import LamportWorkspace

Row = dict[str, Any]
Call = Callable[[], object]
_TOKENS: dict[Collective, tuple[int, ...]] = {
    ADD_NORM: (1, 4, 32),
    QK_NORM: (1, 4, 32),
    ALL_GATHER: (1, 16, 64, 4096),
    REDUCE_SCATTER: (1, 16, 64, 4096),
}
_JSON_NAMES = {"pipelined": "wide", "copy engine": "copy", "unfused": "apart"}
"""What a row's `method` calls these algorithms, for the programs that read it."""


def all_reduce_rows(
    set_up: SetUp, host: HostCommunicator, options: Options, sizes: Sequence[int]
) -> list[Row]:
    rows, random = [], torch.Generator(options.device).manual_seed(set_up.rank)
    for size in sizes:
        ours, described = _our_algorithm(host, "all_reduce", size)
        nccl = Algorithm("NCCL", options.baselines["all_reduce"], sums_in_rank_order=False)
        source, result = ALL_REDUCE.operands(options.shapes, size, set_up.size, options.device)
        source.normal_(generator=random)
        calls = {
            "overlay_us": partial(ours.run, source, result),
            "nccl_us": partial(nccl.run, source, result),
        }
        times = _time(set_up, host, calls, size)
        times |= {
            f"eager_{side}": time for side, time in _time(set_up, host, calls, size, eager=True).items()
        }
        checks = [(ALL_REDUCE, each, size) for each in (ours, nccl)]
        self_test.check_chosen(host.mailboxes.launcher, options.shapes, checks, set_up)
        rows.append({"ranks": set_up.size, "bytes": size} | times | described)
    return rows


def other_rows(set_up: SetUp, host: HostCommunicator, options: Options) -> list[Row]:
    all_reduce = options.baselines["all_reduce"]
    stock: dict[str, Run] = {
        **options.baselines,
        "add_norm": partial(stock_norms.add_norm, all_reduce),
        "qk_norm": partial(stock_norms.qk_norm, all_reduce, set_up.size),
    }
    return [
        _row(set_up, host, options, collective, tokens, stock[collective.name])
        for collective, counts in _TOKENS.items()
        for tokens in counts
        if collective.name in host.tables
    ]


def lamport_rows(set_up: SetUp, host: HostCommunicator, options: Options) -> list[Row]:
    """Times vLLM's own QK norm. It waits without a deadline, so only where all pairs passed our test."""
    in_peer_memory = any(each.peer_memory for each in host.algorithms["qk_norm"])
    if len(options.islands) != 1 or "qk_norm" not in host.tables or not in_peer_memory:
        return []
    workspace = LamportWorkspace(set_up, options.device)
    stock = partial(stock_norms.lamport_qk_norm, workspace.pointers, set_up.rank, set_up.size)
    # It reads its round before its predecessor ends, so two in a row can hang. Models never run two so.
    spacer = torch.zeros(1, device=options.device).neg_
    rows = [_row(set_up, host, options, QK_NORM, tokens, stock, spacer) for tokens in _TOKENS[QK_NORM]]
    return [row | {"collective": "qk_norm_lamport"} for row in rows]


def _row(
    set_up: SetUp,
    host: HostCommunicator,
    options: Options,
    collective: Collective,
    tokens: int,
    stock: Run,
    spacer: Call | None = None,
) -> Row:
    size = tokens * collective.token_bytes(options.shapes)
    ours, described = _our_algorithm(host, collective.name, size)
    operands = collective.operands(options.shapes, size, set_up.size, options.device)
    calls: dict[str, Call] = {
        "overlay_us": partial(ours.run, *operands),
        "stock_us": partial(stock, *operands),
    }
    if spacer:  # It goes before every call, and its own time is taken off.
        calls = {side: partial(_one_after_another, spacer, call) for side, call in calls.items()}
    extra = _time(set_up, host, {"spacer": spacer}, size)["spacer"] if spacer else 0
    times = {side: round(time - extra, 2) for side, time in _time(set_up, host, calls, size).items()}
    return {"collective": collective.name, "ranks": set_up.size, "tokens": tokens} | times | described


def _one_after_another(*calls: Call) -> None:
    for call in calls:
        call()


def _time(
    set_up: SetUp, host: HostCommunicator, calls: Mapping[str, Call], size: int, eager: bool = False
) -> Row:
    """Microseconds for each call. Smaller sizes get more calls in a graph, and more replays."""
    repeats, replays = max(1, min(100, (16 << 20) // size)), 9 if size < 64 << 20 else 3
    times = time_calls(set_up, calls, repeats, replays, eager)
    host.abort_state.check()
    return {side: round(time, 2) for side, time in times.items()}


def _our_algorithm(host: HostCommunicator, collective: str, size: int) -> tuple[Algorithm, Row]:
    """What a server takes, or if that is NCCL, our best at the nearest timed size. A row's keys follow."""
    ours = chosen = host.tables[collective].choose(size)
    if chosen.is_baseline:
        timings = host.timings[collective]
        timed = [at for at in timings if not all(each.is_baseline for each in timings[at])]
        times = timings[min(timed, key=lambda at: abs(math.log(at / size)))]
        ours = min((each for each in times if not each.is_baseline), key=times.__getitem__)
    names = {"algorithm": ours.name, "method": _JSON_NAMES.get(ours.name, ours.name)}
    return ours, names | {"chosen": ours is chosen}
