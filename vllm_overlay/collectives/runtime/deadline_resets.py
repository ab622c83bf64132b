"""Decides when the deadlines of a group's kernels restart, because a rank is at work on its host."""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence

from vllm_overlay.supervision import stack, work
from vllm_overlay.utils import procfs

_SAMPLES_PER_DEADLINE = 20
_MIN_SAMPLE_SECONDS, _MAX_SAMPLE_SECONDS = 0.3, 5.0
"""The least is longer than a beat, so that a peer that beats is never taken for silent."""


class Heartbeat(ctypes.Structure):
    """One for each rank, in the group's shared memory. `beats` stands still while that rank holds the GIL."""

    _fields_ = (("pid", ctypes.c_uint64), ("thread_id", ctypes.c_uint64), ("beats", ctypes.c_uint64))


class DeadlineResets:
    """Looks for work in the thread that made this, and in any peer whose heartbeat has stopped.

    It needs no supervisor, so it also holds for the offline LLM class.
    """

    def __init__(self, heartbeats: Sequence[Heartbeat], rank: int, position: Callable[[], Hashable]) -> None:
        self._heartbeats, self._rank, self._position = heartbeats, rank, position
        self._thread = threading.get_ident()
        heartbeats[rank].thread_id, heartbeats[rank].pid = threading.get_native_id(), os.getpid()
        self._beats = [0] * len(heartbeats)
        self._detectors: dict[int, work.WorkDetector] = {}
        self._activity: stack.Activity | None = None
        self._last_position = position()
        self._sampled_at = self._worked_at = time.monotonic()
        self._sampled_ticks = self._call_began = procfs.ticks()
        self._working_since: float | None = None

    def is_due(self, deadline: float) -> bool:
        """Beats, and now and then looks for work. Call it a few times a second, from another thread."""
        self._heartbeats[self._rank].beats += 1
        now = time.monotonic()
        period = min(max(deadline / _SAMPLES_PER_DEADLINE, _MIN_SAMPLE_SECONDS), _MAX_SAMPLE_SECONDS)
        if now - self._sampled_at < period:
            return False
        self._sampled_at = now
        before, self._sampled_ticks = self._sampled_ticks, procfs.ticks()
        if (position := self._position()) != self._last_position:
            self._last_position, self._call_began = position, before
            self._detectors, self._activity, self._working_since = {}, None, None
            return False
        with contextlib.suppress(OSError):  # The process may be out of file descriptors for a while.
            if self._anyone_works():
                # A whole deadline with no work has ended every wait, so what follows is other work.
                if self._working_since is None or now - self._worked_at > deadline:
                    self._working_since = now
                self._worked_at = now
                return now - self._working_since + deadline < work.MAX_WORK_SECONDS
        return False

    def _anyone_works(self) -> bool:
        before, self._activity = self._activity, stack.activity_of(self._thread)
        may_spin, pool_thread_id = {}, 0
        if self._activity and not self._activity.waiting:
            may_spin[self._rank] = not self._activity.runs_python(before)
            pool_thread_id = self._activity.pool_thread_id
        beats, self._beats = self._beats, [each.beats for each in self._heartbeats]
        for rank, heartbeat in enumerate(self._heartbeats):
            # A peer that spins with the GIL held passes too. The limit on a step still ends that wait.
            if heartbeat.pid and self._beats[rank] == beats[rank]:
                may_spin[rank] = False
        self._detectors = {rank: self._detectors.get(rank) or self._detector(rank) for rank in may_spin}
        worked = [
            detector.has_worked(self._call_began, pool_thread_id, may_spin=may_spin[rank])
            for rank, detector in self._detectors.items()
        ]
        return any(worked) or bool(self._activity and self._activity.compiling)

    def _detector(self, rank: int) -> work.WorkDetector:
        return work.WorkDetector(self._heartbeats[rank].pid, self._heartbeats[rank].thread_id)
