"""Reads the status table, and says when the server has stalled and because of whom."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

from vllm_overlay.supervision import blame, work
from vllm_overlay.supervision.status_table import Record
from vllm_overlay.supervision.verdict import Verdict, is_stopped, who

MIN_LONG_CALL_SECONDS = 120.0
"""Setting up NCCL is one long collective, so a short timeout does not apply to it."""


@dataclass
class _Timer:
    """When something last changed, and when there was last that or evidence of work."""

    state: Hashable
    changed_at: float
    worked_at: float


class StallDetector:
    """Finds a stall: a timeout's length with neither progress nor evidence of work.

    Its clock is the sum of the `elapsed` that it is given, so a pause of the whole server is no stall.
    """

    def __init__(self, timeout: float) -> None:
        self.held_up: list[Record] = []
        """The processes that may be waiting for work which the last call saw."""
        self._timeout = timeout
        self._sample_seconds = min(timeout / 8, 1.0)
        self._now, self._sampled_at = 0.0, -math.inf
        self._timers: dict[Hashable, _Timer] = {}
        self._work_detectors: dict[str, work.WorkDetector] = {}
        self._workers: list[Record] = []
        self._last_workers: dict[int, Record] = {}

    def stall(self, records: list[Record], elapsed: float) -> Verdict | None:
        """Advances the clock by `elapsed` seconds, and returns a verdict if the server has stalled."""
        self._now += elapsed
        stopped = {each.id for each in records if is_stopped(each)}
        for record in records:
            # A process that cannot even run its heartbeat is stalled, with or without requests.
            due = record.id in stopped or record.phase in ("idle", "step")
            self._time(record.id, record.beats, due)
        limits = {engine: self._time_engine(records, engine) for engine in {each.engine for each in records}}

        self.held_up = []
        for worker in self._find_workers([each for each in records if each.id not in stopped]):
            # Any of these may be waiting for it, even with the GIL held.
            for record in (each for each in records if worker.in_lockstep or each.engine == worker.engine):
                self.held_up.append(record)
                self._last_workers[record.engine] = worker
                for key in {record.id, ("engine", record.engine)} - stopped:
                    self._timers[key].worked_at = self._now

        for record in records:
            if self._now - self._timers[record.id].worked_at >= self._timeout:
                state = "is stopped" if record.id in stopped else "is frozen"
                return blame.stalled([record], self._timeout, state)
        for engine, limit in limits.items():
            if self._now - self._timers["engine", engine].worked_at >= limit:
                return self._blame(records, engine, limit, stopped)
        return self._endless_work(records)

    def for_another_host(self, record: Record) -> Record:
        """A local process's record, with what only this host can see of it."""
        at_work = any(worker.id == record.id for worker in self._workers)
        return replace(record, stopped=is_stopped(record), at_work=at_work)

    def _time(self, key: Hashable, state: Hashable, due: bool) -> None:
        timer = self._timers.get(key)
        if not due or not timer or timer.state != state:
            self._timers[key] = _Timer(state, self._now, self._now)

    def _seconds_unchanged(self, key: Hashable) -> float:
        return self._now - self._timers[key].changed_at

    def _seconds_without_progress(self, record: Record) -> float:
        return max(self._seconds_unchanged(record.id), self._seconds_unchanged(("engine", record.engine)))

    def _time_engine(self, everyone: list[Record], engine: int) -> float:
        """Times an engine and its ranks as one, since they wait for one another. Returns their timeout."""
        group = [record for record in everyone if record.engine == engine]
        in_long_call = [record for record in everyone if record.is_rank and record.phase == "long_call"]
        if any(record.phase == "step" for record in group):
            # Data-parallel engines step together, and one of them may be in a long call.
            due, limit = all(record.engine == engine for record in in_long_call), self._timeout
        else:
            exempt = in_long_call or any(record.open_ended for record in group)
            due = not exempt and any(record.phase == "collective" for record in group)
            limit = max(self._timeout, MIN_LONG_CALL_SECONDS)
        state = (limit, *((record.calls, record.collectives, record.moves) for record in group))
        self._time(("engine", engine), state, due)
        return limit

    def _find_workers(self, records: list[Record]) -> list[Record]:
        """The processes that show evidence of work.

        Only those that make no progress are examined, so a healthy server costs nothing.
        """
        if self._now - self._sampled_at < self._sample_seconds:
            return []
        self._sampled_at = self._now
        slow = [each for each in records if self._seconds_without_progress(each) > self._sample_seconds]
        known, self._work_detectors = self._work_detectors, {}
        self._workers = workers = [each for each in records if each.at_work]
        for record in (each for each in slow if each.is_local):
            # What a process last said of itself is out of date once its heartbeat has stopped.
            silent = self._seconds_unchanged(record.id) > 2 * self._sample_seconds
            waiting = record.communicating or record.awaits_ranks
            if record.compiling and not silent:
                workers.append(record)
            elif silent or not (waiting or record.phase == "idle"):
                detector = known.get(record.id) or work.WorkDetector(record.pid, record.thread_id)
                self._work_detectors[record.id] = detector
                may_spin = waiting or (record.has_device and (silent or not record.runs_python))
                may_spin &= not record.compiling
                if detector.has_worked(record.call_began, record.pool_thread_id, may_spin=may_spin):
                    workers.append(record)
        return workers

    def _endless_work(self, records: list[Record]) -> Verdict | None:
        limit = max(work.MAX_WORK_SECONDS, self._timeout)
        stuck = (each.engine for each in records if self._seconds_without_progress(each) >= limit)
        if not (worker := next(filter(None, map(self._last_workers.get, stuck)), None)):
            return None
        place = f" in {worker.place}" if worker.place else ""
        return Verdict(
            f"{who(worker)} worked for {limit:g} s{place} and made no progress. "
            "A VLLM_OVERLAY_HANG_TIMEOUT above that time allows more.",
            timed_out=worker.is_rank and worker.has_peers,
            stalled=True,
        )

    def _blame(self, everyone: list[Record], engine: int, limit: float, stopped: set[str]) -> Verdict:
        # Engines that step together wait for one another, so the first to time out need not be the cause.
        others = sorted({each.engine for each in everyone if each.in_lockstep} - {engine})
        groups = [[each for each in everyone if each.engine == number] for number in (engine, *others)]
        members = [record for group in groups for record in group]
        for record in members:
            if record.id in stopped:
                return blame.stalled([record], limit, "is stopped")
        for record in members:
            if self._seconds_unchanged(record.id) > self._timeout / 2:
                return blame.stalled([record], limit, "is frozen")
        suspects = min(map(blame.hindmost, groups), key=lambda each: blame.waits(each[0]))
        place = suspects[0].place
        return blame.stalled(suspects, limit, f"is in {place}" if place else "waits for the device")
