"""The processes that a server has started, even after their parents have died."""

import os
import signal
import time
from collections.abc import Callable

from vllm_overlay.utils import procfs


class ProcessTree:
    """Tracks a server's processes: those that a member started, or that inherited `marker` (NAME=VALUE).

    Children that the front end had before `since` do not: a shell makes `tee` one in `> >(tee log)`.
    """

    def __init__(self, front_end: int, since: int, marker: str) -> None:
        self._front_end = front_end
        self._since = since
        self._marker = marker.encode()
        self._examined = {front_end, os.getpid()}
        self._members: dict[int, int] = {}

    def adopt(self, pid: int, born: int) -> None:
        """Adds a process that something else started for the server, as Ray does its ranks."""
        if pid != self._front_end and procfs.process(pid, born):
            self._members[pid] = born

    def scan(self) -> list[int]:
        """The living members. It reads only the processes that are new, so it can run often."""
        present = procfs.pids()
        new = [found for pid in present - self._examined if (found := procfs.process(pid))]
        self._examined = present
        parents = {*self._members, *([self._front_end] if os.getppid() == self._front_end else [])}
        new = [each for each in new if each.born >= self._since]
        while joined := [each for each in new if each.parent in parents or self._is_marked(each.pid)]:
            self._members.update((each.pid, each.born) for each in joined)
            parents.update(each.pid for each in joined)
            new = [each for each in new if each not in joined]
        self._members = {
            pid: born
            for pid, born in self._members.items()
            if (it := procfs.process(pid, born)) and not it.gone
        }
        return list(self._members)

    def end(self, grace: float) -> list[int]:
        """Ends every member, with `grace` seconds after SIGTERM. Returns those that outlive SIGKILL."""
        if grace:
            self._send(signal.SIGTERM, _is_worker)
            self._send(signal.SIGCONT, _is_worker)
            self._wait(grace, _is_worker)
        self._wait(8, _is_worker, signal.SIGKILL)
        # Python's tracker now removes the segments that it knows of, and leaves.
        self._wait(1, lambda _: True)
        self._wait(1, lambda _: True, signal.SIGKILL)
        return self.scan()

    def _is_marked(self, pid: int) -> bool:
        return self._marker in procfs.read(pid, "environ").split(b"\0")

    def _send(self, signal_number: int, chosen: Callable[[int], bool]) -> None:
        for pid in filter(chosen, self.scan()):
            procfs.send(pid, self._members[pid], signal_number)

    def _wait(self, seconds: float, chosen: Callable[[int], bool], signal_number: int = 0) -> None:
        deadline = time.monotonic() + seconds
        while any(map(chosen, self.scan())) and time.monotonic() < deadline:
            self._send(signal_number, chosen)
            time.sleep(0.05)


def _is_worker(pid: int) -> bool:
    return b"multiprocessing.resource_tracker" not in procfs.read(pid, "cmdline")
