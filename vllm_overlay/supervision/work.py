"""Tells from /proc whether a thread that makes no visible progress is at work.

It looks from outside, so it also sees a process that holds the GIL and can say nothing of itself.
"""

import os
import platform
import time
from dataclasses import dataclass

from vllm_overlay.utils import procfs

MAX_WORK_SECONDS = 3600.0
"""How long work may go on with no progress. A loop that never ends looks like work too."""

# Rates, each second, that a heartbeat, a polling loop or a periodic log line stays well below.
_MIN_CORES = 0.05
_MIN_THREAD_BYTES = 16 << 10
_MIN_PROCESS_BYTES = 1 << 20
_MIN_PAGE_FAULTS = 64
_MIN_CPU_SECONDS = 0.025
"""Over two clock ticks, which is how CPU time is counted."""


@dataclass(frozen=True)
class _Syscalls:
    on_descriptor: frozenset[int] = frozenset()
    """read and write in their forms, close, fstat, flock, fsync, fdatasync and getdents64."""
    on_path: frozenset[int] = frozenset()
    """open and stat in their forms."""
    ioctl: int | None = None


_SYSCALLS = {
    "x86_64": _Syscalls(
        frozenset({0, 1, 17, 18, 19, 20, 3, 5, 73, 74, 75, 217}), frozenset({2, 257, 4, 6, 262, 332}), 16
    ),
    "aarch64": _Syscalls(
        frozenset({63, 64, 67, 68, 65, 66, 57, 80, 32, 82, 83, 61}), frozenset({56, 79, 291}), 29
    ),
}.get(platform.machine(), _Syscalls())


@dataclass(frozen=True)
class _Usage:
    cpu_seconds: float = 0
    io_bytes: int = 0
    minor_faults: int = 0
    major_faults: int = 0


class WorkDetector:
    """Watches one thread, and the threads and processes that have been started to help it.

    The caller leaves out a thread that is known to wait for another rank or for the device.
    """

    def __init__(self, pid: int, thread_id: int) -> None:
        self._pid, self._thread_id = pid, thread_id
        self._sampled_at: float | None = None
        self._usage: dict[int, _Usage] = {}
        self._io_bytes = self._resident_bytes = 0

    def has_worked(self, since: int, pool_thread_id: int, *, may_spin: bool) -> bool:
        """Whether there is evidence of work since the last call. The first call only takes a reading.

        `since` is when the thread's task began, in clock ticks. An older helper, such as a cache server
        or NCCL's proxy, is busy for reasons of its own, and counts only if it moves files in bulk.
        `pool_thread_id`, unless 0, names one that counts all the same, since the thread waits for its result.
        With `may_spin`, CPU time alone proves nothing: CUDA spins in any call that waits for the device.
        """
        process = procfs.process(self._pid)
        if not process or process.stopped:
            return False
        named = (self._thread_id, pool_thread_id)
        threads = [each for each in procfs.threads(self._pid) if each.id in named or each.born >= since]
        for child in procfs.descendants({self._pid}):
            if child.born >= since:
                threads += procfs.threads(child.pid)

        now, io_bytes = time.monotonic(), _io_bytes(self._pid, "io")
        sampled_at, self._sampled_at = self._sampled_at, now
        moved, self._io_bytes = io_bytes - self._io_bytes, io_bytes
        grown = process.resident_bytes - self._resident_bytes
        self._resident_bytes = process.resident_bytes
        before, self._usage = self._usage, {each.id: _usage(each) for each in threads}
        if sampled_at is None:
            return False

        seconds = max(now - sampled_at, 0.2)
        if moved > _MIN_PROCESS_BYTES * seconds:
            return True
        for thread in threads:
            new = self._usage[thread.id]
            old = before.get(thread.id, _Usage() if thread.born >= since else new)
            if new.major_faults > old.major_faults or _waits_for_a_file(thread):
                return True
            if new.io_bytes - old.io_bytes > _MIN_THREAD_BYTES * seconds:
                return True
            if new.cpu_seconds - old.cpu_seconds > max(_MIN_CORES * seconds, _MIN_CPU_SECONDS):
                # A spin touches no new memory. Nor does freeing, but that shrinks the process.
                # Growth counts only beside faults of this thread's own, which huge pages make few.
                faults = new.minor_faults - old.minor_faults
                resized = abs(grown) if faults else -grown
                allocates = faults > _MIN_PAGE_FAULTS * seconds or resized > _MIN_PROCESS_BYTES * seconds
                if allocates or not may_spin or thread.pid != self._pid:
                    return True
        return False


def _usage(thread: procfs.Thread) -> _Usage:
    io_bytes = _io_bytes(thread.pid, f"task/{thread.id}/io")
    return _Usage(thread.cpu_seconds, io_bytes, thread.minor_faults, thread.major_faults)


def _io_bytes(pid: int, name: str) -> int:
    """What went through read and write. Linux leaves out send and recv, so ZeroMQ and gloo do not count."""
    lines = (line.partition(b":") for line in procfs.read(pid, name).splitlines())
    return sum(int(value) for key, _, value in lines if key in (b"rchar", b"wchar"))


def _waits_for_a_file(thread: procfs.Thread) -> bool:
    """Whether the thread is blocked on a file, and not on a pipe or the GPU.

    A disk puts a thread in uninterruptible sleep, and so does the GPU's driver, but in an ioctl.

    FUSE and some network file systems let it sleep as a pipe would, so only the system call tells.
    Only an ancestor may read that under Yama; without it, any uninterruptible sleep counts.
    """
    words = procfs.read(thread.pid, f"task/{thread.id}/syscall").split()
    number = int(words[0]) if words and words[0].isdigit() else -1
    if number in _SYSCALLS.on_path:
        return True
    if number not in _SYSCALLS.on_descriptor:
        return thread.uninterruptible and number != _SYSCALLS.ioctl
    descriptor = int(words[1], 16)
    try:
        path = os.readlink(f"/proc/{thread.pid}/fd/{descriptor}")  # noqa: PTH115
    except OSError:
        return thread.uninterruptible
    return descriptor > 2 and path.startswith("/") and not path.startswith(("/dev/", "/proc/", "/memfd:"))
