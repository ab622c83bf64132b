"""Lets two threads run one at a time, on one core."""

import ctypes
import os
from contextlib import suppress
from queue import SimpleQueue

_current_cpu = ctypes.CDLL(None).sched_getcpu
_EVERY_CPU = range(os.cpu_count() or 1)


class Turns:
    """Whose turn it is, of threads 0 and 1.

    Linux wakes a thread on an idle core, whose caches are cold, and launches there take over twice as long.
    So a sleeper is pinned to the core of the thread that wakes it. It unpins itself before it works, as the
    threads and compilers that it starts would inherit the one core.
    """

    def __init__(self) -> None:
        self.current = 0
        self._bells: list[SimpleQueue[None]] = [SimpleQueue(), SimpleQueue()]
        self._unpinned: dict[int, set[int]] = {}
        """A pinned thread's CPUs, until it has them back."""

    def give(self, to: int, native_id: int) -> None:
        with suppress(OSError, ValueError):  # A sandbox may forbid these calls.
            self._unpinned.setdefault(to, os.sched_getaffinity(native_id))
            os.sched_setaffinity(native_id, [_current_cpu()])
        self.current = to
        self._bells[to].put(None)

    def wait(self, own: int) -> None:
        while self.current != own:
            self._bells[own].get()
        # Linux remembers a mask. Where only a cpuset confined the thread, it must still follow that cpuset.
        allowed = self._unpinned.get(own)
        for cpus in (_EVERY_CPU, allowed) if allowed else ():
            with suppress(OSError):
                if os.sched_getaffinity(0) != allowed:
                    os.sched_setaffinity(0, cpus)
        self._unpinned.pop(own, None)
