"""A server's speed, as its client sees it."""

import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from vllm_overlay.bench.server import Refused, Server
from vllm_overlay.bench.trial import SHORT_PROMPT, Case

_REPEATS, _ENOUGH_SECONDS = 3, 5
_MOST_REPEATS, _NOISY_SECONDS = 12, 1
_WARM_UP_PROMPT, _WARM_UP_TOKENS = 10_000, 12


@dataclass(frozen=True)
class Arrival:
    seconds: float
    request: int
    tokens: int


def warm_up(server: Server, case: Case, batches: Sequence[int]) -> None:
    """Runs steps of every size that will be timed, so that their kernels are compiled."""
    for length in {min(length, _WARM_UP_PROMPT) for length in case.prompts}:
        with suppress(Refused):
            server.complete(_prompts(case, 1, length, "warm-up"), 1)
    for requests in batches:
        with suppress(Refused):
            arrivals(server, case, requests, _WARM_UP_TOKENS, "warm-up")


def tokens_a_second(server: Server, case: Case, requests: int) -> float:
    """The median of a few rates, with this many requests to each replica."""
    rates = [
        steady_rate(arrivals(server, case, requests, case.reply_tokens, turn)) for turn in range(_REPEATS)
    ]
    return round(statistics.median(rates), 1)


def first_token_seconds(server: Server, case: Case, length: int) -> float:
    """Times a prompt's first token. The best of a few counts, as the first may compile a kernel."""
    times: list[float] = []
    while len(times) < _repeats(sum(times)):
        prompts, started = _prompts(case, 1, length, len(times)), time.perf_counter()
        server.complete(prompts, 1)
        times.append(time.perf_counter() - started)
    return round(min(times), 4)


def _repeats(seconds_so_far: float) -> int:
    if seconds_so_far < _NOISY_SECONDS:
        return _MOST_REPEATS
    return _REPEATS if seconds_so_far <= _ENOUGH_SECONDS else 2


def arrivals(server: Server, case: Case, requests: int, tokens: int, turn: object) -> list[Arrival]:
    """Sends this many requests to each replica, all at once."""

    def ask(replica: int) -> list[Arrival]:
        prompts = _prompts(case, requests, SHORT_PROMPT, (turn, replica))
        return [
            Arrival(time.perf_counter(), replica * requests + choice["index"], len(choice["token_ids"]))
            for choice in server.stream(prompts, tokens, replica if case.replicas > 1 else None)
        ]

    pool = ThreadPoolExecutor(case.replicas)
    try:
        return [arrival for own in pool.map(ask, range(case.replicas)) for arrival in own]
    finally:
        pool.shutdown(wait=False)  # A signal must not wait for a server that hangs.


def steady_rate(arrived: Sequence[Arrival]) -> float:
    """Tokens a second while every request decodes. Prompts are read in batches that differ each time."""
    requests = {arrival.request for arrival in arrived}
    each = [[arrival for arrival in arrived if arrival.request == request] for request in requests]
    start, end = max(own[0].seconds for own in each), min(own[-1].seconds for own in each)
    rate = 0.0
    for own in each:
        steady = [arrival for arrival in own if start <= arrival.seconds <= end]
        if len(steady) < 2:
            raise Refused(f"The server never decoded all {len(requests)} requests at once.")
        rate += sum(arrival.tokens for arrival in steady[1:]) / (steady[-1].seconds - steady[0].seconds)
    return rate


def _prompts(case: Case, count: int, length: int, turn: object) -> list[list[int]]:
    """Random tokens: the same for every side, and new at each turn, so that no prefix cache has them."""
    chance = random.Random(f"{count} {length} {turn}")
    return [chance.choices(range(case.vocabulary), k=length) for _ in range(count)]
