"""Finds from how many tokens overlap pays, and with which algorithm, by running one real piece."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from vllm_overlay.collectives.algorithms.algorithm import LARGE_BYTES, Algorithm
from vllm_overlay.collectives.autotune import self_test
from vllm_overlay.collectives.autotune.table import Table, Timings
from vllm_overlay.collectives.autotune.timing import time_calls
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.ops.collective import Collective, Shapes
from vllm_overlay.collectives.ops.registry import COLLECTIVES
from vllm_overlay.distributed.vote import SetUp
from vllm_overlay.utils.sizes import size_text

FEWEST_TOKENS = 256
_MOST_TOKENS = 4096
_MARGIN = 1.03
_REPLAYS = 3
_DRAIN_SECONDS = 30
_ROWS_A_TOKEN = 8
"""Tensors of the model's width at a step's peak: four of its own, and four as the halves are joined."""
_ROW_ERROR, _ODD_ROWS = 0.1, 0.1
"""Rounding moves a row by far less than the first. It also sends a few tokens to other experts."""


@dataclass(frozen=True)
class Trial:
    """One piece, or two layers, on made-up inputs for a number of tokens."""

    arguments: Callable[[int], Sequence[Any]]
    whole: Callable[..., object]
    in_halves: Callable[[Sequence[Any], Algorithm | None], object]
    rows: Callable[[Any], list[torch.Tensor]]
    """Gives each tensor that the piece computed as a matrix, with a row for each token."""


@dataclass(frozen=True)
class Choice:
    from_tokens: int
    algorithm: Algorithm | None
    """What large all-reduces take under overlap, or None for the table's choice."""
    speed_up: float

    def __str__(self) -> str:
        by = f" by {self.algorithm.name}" if self.algorithm else ""
        if self.algorithm and self.algorithm.min_bytes > LARGE_BYTES:
            by += f" in halves from {size_text(self.algorithm.min_bytes)}"
        return f"on from {self.from_tokens} tokens{by}; a layer ran {self.speed_up:.2f} times as fast"


def has_room(set_up: SetUp, shapes: Shapes, widest_layer: int, tokens: int, device: torch.device) -> bool:
    """Whether every rank can hold a step in halves. Running out amid the collectives would end the server.

    It tries an allocation, since vLLM may have capped torch's allocator below what is free.
    """
    # An MLP holds its gate and up projections beside their product.
    values = tokens * (_ROWS_A_TOKEN * shapes.width + widest_layer * 3 // 2)
    try:
        torch.empty(values, dtype=shapes.dtype, device=device)
        fits = True
    except torch.OutOfMemoryError:
        fits = False
    torch.cuda.empty_cache()  # Or a small tensor that lasts could hold the whole block.
    return all(set_up.gather(fits))


def drain(host: HostCommunicator, set_up: SetUp) -> bool:
    """After a failed trial, raises unless every collective ends. One that a rank has missed never does."""
    with set_up.step("end them"):
        stream, deadline = torch.cuda.current_stream(), time.monotonic() + _DRAIN_SECONDS
        while not stream.query():  # NCCL would wait for ever.
            if time.monotonic() > deadline:
                raise TimeoutError(f"they took over {_DRAIN_SECONDS} s")
            time.sleep(0.01)
        host.abort_state.check()
    return True


def calibrate(
    host: HostCommunicator, shapes: Shapes, trial: Trial, max_tokens: int, set_up: SetUp
) -> Choice | str:
    """Gives the choice, or the reason against overlap.

    Timing begins at a whole step, since fewer tokens may wait for the CPU. The values are compared at half of
    that, so that their copies have room.
    """
    most = min(max_tokens, _MOST_TOKENS)
    counts = [most >> shift for shift in range(5) if most >> shift >= FEWEST_TOKENS]
    if len(counts) < 2:
        return f"a step has only {max_tokens} tokens"
    compared, half_bytes = counts[1], most // 2 * ALL_REDUCE.token_bytes(shapes)
    name = ALL_REDUCE.name
    large = worth_trying(host.algorithms[name], host.tables[name], host.timings[name], half_bytes)
    candidates: list[Algorithm | None] = [None, *large]
    choice, savings = None, {}
    with set_up.step("time a piece of the model"):
        for tokens in counts:
            _rehearse(host, trial, tokens)
            arguments = trial.arguments(tokens)
            calls: dict[object, Callable[[], object]] = {"whole": partial(trial.whole, *arguments)}
            calls |= {each: partial(trial.in_halves, arguments, each) for each in candidates}
            times = time_calls(set_up, calls, 1, _REPLAYS, eager=True)
            candidates = [best := min(candidates, key=times.__getitem__)]
            savings[tokens] = times["whole"] - times[best] * _MARGIN
            if savings[tokens] < 0:
                break
            choice = choice or Choice(tokens, best, times["whole"] / times[best])
    if choice is None:
        return f"at {most} tokens it took {times[best] / times['whole']:.2f} times as long"
    del arguments, calls
    if choice.algorithm:
        checks = [(ALL_REDUCE, choice.algorithm, half_bytes)]
        self_test.check_chosen(host.mailboxes.launcher, shapes, checks, set_up)
    with set_up.step("get the same values in halves"):
        expected = trial.rows(trial.whole(*trial.arguments(compared)))
        found = trial.rows(trial.in_halves(trial.arguments(compared), choice.algorithm))
        odd = max(map(_count_odd_rows, expected, found), default=0)
    if (odd := max(set_up.gather(odd))) > _ODD_ROWS * compared:
        return f"{odd} of {compared} tokens got other values in halves"
    return replace(choice, from_tokens=break_even(savings))


def break_even(savings: Mapping[int, float]) -> int:
    """From how many tokens halves save time, by a line from the last size that saved to one that did not.

    Most steps of a long prompt are a little short of a timed size, as other requests take some tokens.
    """
    paid = min(tokens for tokens, saved in savings.items() if saved >= 0)
    if (lost := min(savings)) == paid:
        return paid
    return paid - int((paid - lost) * savings[paid] / (savings[paid] - savings[lost]))


def worth_trying(
    algorithms: Sequence[Algorithm], table: Table, timings: Timings, size: int
) -> list[Algorithm]:
    """All those for large tensors: the fastest alone may use many SMs, and beside a GEMM another may win.

    A lossy one is left out unless the table has one too, since the log has by then said whether any serves.
    One that packs begins at the timed size from which autotune kept it, and must reach down to `size`.
    """
    if size < LARGE_BYTES:
        return []
    found = []
    for each in algorithms:
        if each.packs:
            if (smallest := _kept_from(timings, each.name)) and smallest <= size:
                found.append(replace(each, min_bytes=smallest))
        elif each.for_large_tensors and (table.is_lossy or not each.count_wrong):
            found.append(each)
    return found


def _kept_from(timings: Timings, name: str) -> int | None:
    """The size from which all timings hold some setting of this algorithm."""
    kept = takewhile(lambda size: any(each.name == name for each in timings[size]), sorted(timings)[::-1])
    return min(kept, default=None)


def _rehearse(host: HostCommunicator, trial: Trial, tokens: int) -> None:
    """Runs the trial on this rank alone, so that it compiles, loads and allocates while no other waits.

    A rank that failed between two collectives would leave the others waiting for it, and end the server.
    """
    tables = host.tables
    host.tables = {
        each.name: Table((), (Algorithm("zeros", partial(_give_zeros, each)),))
        for each in COLLECTIVES
        if each.name in tables
    }
    try:
        trial.whole(*trial.arguments(tokens))
        trial.in_halves(trial.arguments(tokens), None)
    finally:
        host.tables = tables
    torch.cuda.synchronize()


def _give_zeros(collective: Collective, *operands: object) -> None:
    for output in collective.outputs(operands):
        output.zero_()


def _count_odd_rows(whole: torch.Tensor, halves: torch.Tensor) -> int:
    near = (halves.float() - whole.float()).norm(dim=1) <= _ROW_ERROR * whole.float().norm(dim=1)
    return int((~near).sum())
