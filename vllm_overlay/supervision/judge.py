"""Reads the board, and says when the server has failed and because of whom."""

from collections.abc import Hashable
from dataclasses import dataclass

from vllm_overlay.supervision import procfs
from vllm_overlay.supervision.board import Record

SETTLING_SECONDS = 1.0
"""One death brings on others, and Ctrl-C reaches the ranks as soon as the front end. So wait and see."""
LEAST_ERRAND_SECONDS = 120.0
"""Setting up NCCL is one long collective, so a short timeout does not apply to it."""
LEAST_COMPILE_WAIT_SECONDS = 900.0
"""A compile that uses no CPU waits on a lock: a stale one, or that of another server with the same cache."""
_BUSY_CORES = 0.05


@dataclass(frozen=True)
class Verdict:
    text: str
    timed_out: bool = False
    """The server gave up waiting for one of several ranks."""
    stalled: bool = False
    """Nothing will end by itself."""


def first_death(records: list[Record]) -> Verdict | None:
    """A process that died without a word outranks those that had time to complain of it."""
    for record in records:
        if record.ended_at is None and procfs.has_died(record.pid):
            return Verdict(f"{_who(record)} died: it crashed, or was killed (for lack of memory, perhaps).")
    ended = [record for record in records if record.ended_at is not None]
    if not ended:
        return None
    first = min(ended, key=lambda record: record.ended_at or 0)
    if first.timed_out:
        return Verdict(f"{first.ending} ({first.name} gave up waiting.)", timed_out=True, stalled=True)
    return Verdict(f"{_who(first)} {first.ending}")


class Judge:
    """Its clock is the sum of the `elapsed` that it is given, so a pause of the whole server is no stall."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._now = 0.0
        self._unchanged: dict[Hashable, tuple[Hashable, float]] = {}
        self._cpu_sample: tuple[float, dict[int, float]] | None = None

    def stall(self, records: list[Record], elapsed: float) -> Verdict | None:
        self._now += elapsed
        stopped = {each.pid for each in records if (it := procfs.process(each.pid)) and it.stopped}
        longest = max((self._now - since for _, since in self._unchanged.values()), default=0)
        if longest < self._timeout / 4:
            self._cpu_sample = None
        elif self._compiler_works(records):
            # That excuses everyone who is not stopped.
            self._unchanged = {key: known for key, known in self._unchanged.items() if key in stopped}
        verdicts = [self._silence(record, record.pid in stopped) for record in records]
        verdicts += [self._standstill(records, engine, stopped) for engine in {r.engine for r in records}]
        return next(filter(None, verdicts), None)

    def _seconds_unchanged(self, key: Hashable, state: Hashable, due: bool) -> float:
        known = self._unchanged.get(key)
        if not due or not known or known[0] != state:
            known = self._unchanged[key] = (state, self._now)
        return self._now - known[1]

    def _silence(self, record: Record, stopped: bool) -> Verdict | None:
        """A process that cannot even run its pulse is stalled, with or without requests."""
        due = stopped or record.phase in ("idle", "step")
        if self._seconds_unchanged(record.pid, record.beats, due) < self._timeout:
            return None
        return _stalled([record], self._timeout, "is stopped" if stopped else "is frozen")

    def _standstill(self, everyone: list[Record], engine: int, stopped: set[int]) -> Verdict | None:
        """An engine and its ranks wait for one another, so progress in any of them counts for all."""
        group = [record for record in everyone if record.engine == engine]
        on_errand = [record for record in everyone if record.is_rank and record.phase == "errand"]
        if any(record.phase == "step" for record in group):
            # Data-parallel engines step together, and one of them may be off on an errand.
            due, limit = all(record.engine == engine for record in on_errand), self._timeout
        else:
            excused = on_errand or any(record.open_ended for record in group)
            due = not excused and any(record.phase == "collective" for record in group)
            limit = max(self._timeout, LEAST_ERRAND_SECONDS)
        if any(record.compiling for record in everyone):
            limit = max(limit, LEAST_COMPILE_WAIT_SECONDS)
        state = (limit, *((record.calls, record.collectives, record.moves) for record in group))
        seconds = self._seconds_unchanged(("engine", engine), state, due)
        return self._blame(group, limit, stopped) if seconds >= limit else None

    def _blame(self, group: list[Record], limit: float, stopped: set[int]) -> Verdict:
        for record in group:
            if record.pid in stopped:
                return _stalled([record], limit, "is stopped")
        for record in group:
            if self._now - self._unchanged[record.pid][1] > self._timeout / 2:
                return _stalled([record], limit, "is frozen")
        # The rank that the others wait for has come least far, or is the one not in a collective.
        ranks = [record for record in group if record.is_rank]
        hindmost = min(map(_headway, ranks), default=None)
        suspects = [record for record in ranks if _headway(record) == hindmost]
        if all(record.phase == "idle" for record in suspects):
            # Either the engine is stuck, or the ranks have handed their work to the device and it is.
            suspects = [each for each in group if not each.is_rank and not each.awaits_ranks] or suspects
        suspects = suspects or group
        place = suspects[0].place
        return _stalled(suspects, limit, f"is in {place}" if place else "waits for the device")

    def _compiler_works(self, records: list[Record]) -> bool:
        """In a process or as its child (nvcc, ninja).

        A child from before the call (a cache server, say) counts only while a compiler may be using it.
        """
        if self._cpu_sample and self._now - self._cpu_sample[0] < min(self._timeout / 4, 2):
            return False
        # A process that froze as its call began still seems idle.
        busy = [record for record in records if record.phase != "idle"] or records
        since = min(0 if record.compiling else record.call_began for record in busy)
        processes = [each for each in procfs.descendants({r.pid for r in records}) if each.born >= since]
        processes += [it for each in records if each.compiling and (it := procfs.process(each.pid))]
        before, self._cpu_sample = self._cpu_sample, (self._now, {p.pid: p.cpu_seconds for p in processes})
        if before is None:
            return False
        used = sum(each.cpu_seconds - before[1].get(each.pid, 0) for each in processes)
        return used > max(_BUSY_CORES * (self._now - before[0]), 0.025)


def _headway(record: Record) -> tuple[int, int, bool, bool]:
    return record.calls, record.collectives, record.phase == "idle", record.communicating


def _who(record: Record) -> str:
    return f"{record.name} (pid {record.pid})"


def _stalled(suspects: list[Record], seconds: float, state: str) -> Verdict:
    first = suspects[0]
    who = " and ".join(each.name for each in suspects) if len(suspects) > 1 else _who(first)
    return Verdict(
        f"{who} made no progress for {seconds:g} s: {first.name if len(suspects) > 1 else 'it'} {state}. "
        "VLLM_OVERLAY_HANG_TIMEOUT sets that time.",
        timed_out=first.is_rank and first.has_peers,
        stalled=True,
    )
