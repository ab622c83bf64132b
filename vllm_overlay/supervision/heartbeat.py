"""The watched side: an engine or a rank notes what it does, and a thread publishes that."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm_overlay.supervision import stack
from vllm_overlay.supervision.status_table import Phase, StatusTable, one_line
from vllm_overlay.utils import procfs


class Heartbeat:
    """Reports one thread's progress to the status table, from `start` on. A step only sets attributes."""

    def __init__(self) -> None:
        self.phase: Phase = "long_call"
        self.calls = 0
        self.collectives = 0
        self._table: StatusTable | None = None

    def start(self, table: StatusTable, timeout: float, *, all_peers_here: bool, **identity: Any) -> None:
        """Starts to watch the calling thread.

        Without `all_peers_here`, a long call that waits in a collective is no sign of a stall.
        """
        self._table = table
        table.publish(thread_id=threading.get_native_id(), call_began=procfs.ticks(), **identity)
        threading.Thread(
            target=self._beat,
            args=(table, threading.get_ident(), min(timeout / 8, 1.0), all_peers_here),
            name="OverlayHeartbeat",
            daemon=True,
        ).start()

    def step(self) -> None:
        self.phase = "step"
        self.calls += 1

    @contextmanager
    def long_call(self, *, open_ended: bool = False) -> Iterator[None]:
        """Marks a call that may take any time. If `open_ended`, so may its collectives."""
        before, self.phase = self.phase, "long_call"
        self.calls += 1
        # Said at once, because a long call may keep the interpreter lock for long. What the last beat saw
        # the thread wait for is over, and would hide its work.
        self._publish(phase="long_call", open_ended=open_ended, communicating=False, awaits_ranks=False)
        try:
            yield
        finally:
            self.phase = before
            if open_ended:
                self._publish(open_ended=False)

    def end(self, how: str, *, timed_out: bool = False) -> None:
        """Publishes how this process ended. Only the first call counts: the rest are consequences."""
        if self._table and self._table.mine.ended_at is None:
            self._publish(ended_at=time.monotonic(), ending=one_line(how), timed_out=timed_out)

    def _publish(self, **changes: Any) -> None:
        if self._table:
            self._table.publish(**changes)

    def _beat(self, table: StatusTable, thread: int, period: float, all_peers_here: bool) -> None:
        record, last, beat_at = table.mine, None, procfs.ticks()
        while True:
            time.sleep(period)
            before, beat_at = beat_at, procfs.ticks()
            calls = self.calls
            # While calls follow one another there is progress, and no need to look closer.
            slow = self.phase != "idle" and calls == record.calls
            now = stack.activity_of(thread) if slow else None
            phase = self.phase
            moved = now and last and now.in_model != last.in_model
            if phase == "long_call" and all_peers_here and now and now.communicating and not now.compiling:
                phase = "collective" if last and now.in_code == last.in_code else "long_call"
            runs_python, last = bool(now and now.runs_python(last)), now
            table.publish(
                phase=phase,
                beats=record.beats + 1,
                calls=calls,
                call_began=record.call_began if calls == record.calls else before,
                collectives=self.collectives,
                moves=record.moves + bool(moved),
                compiling=bool(now and now.compiling),
                communicating=bool(now and now.communicating),
                awaits_ranks=bool(now and now.awaits_ranks),
                runs_python=runs_python,
                pool_thread_id=now.pool_thread_id if now else 0,
                place=now.place if now else "",
            )
