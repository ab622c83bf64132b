"""What /proc says of a process. A pid is used again, so a process is its pid and its birth."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

_EXITING = 0x4
"""PF_EXITING: set from the moment of death, while giving back memory can take seconds."""


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    born: int
    """Clock ticks since boot."""
    cpu_seconds: float
    """With those of the children that it has waited for."""
    stopped: bool
    dying: bool
    gone: bool
    """It holds nothing any more, and only waits for its parent to notice."""


def read(pid: int, name: str) -> bytes:
    """Empty if the process has gone or is not ours to read."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def process(pid: int, born: int | None = None) -> Process | None:
    # proc_pid_stat(5) numbers the fields from 1. The second is a name, which may hold anything.
    field = [b"", b"", b"", *read(pid, "stat").rpartition(b")")[2].split()]
    if len(field) < 23 or born not in (None, int(field[22])):
        return None
    zombie = field[3] in (b"Z", b"X")
    return Process(
        pid=pid,
        parent=int(field[4]),
        born=int(field[22]),
        cpu_seconds=sum(map(int, field[14:18])) / os.sysconf("SC_CLK_TCK"),
        stopped=field[3] in (b"T", b"t"),
        dying=zombie or bool(int(field[9]) & _EXITING),
        gone=zombie and int(field[20]) <= 1,
    )


def has_died(pid: int) -> bool:
    """For a caller that asks often, so that the pid cannot have been used again.

    It does not go by birth, which a restore from a process checkpoint changes.
    """
    if found := process(pid):
        return found.dying
    # Reading also fails when the caller is out of file descriptors. This needs none.
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def ticks() -> int:
    """Now, on the clock of `Process.born`, and never later than the birth of a process yet to start."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")) - 1


def birth(pid: int) -> int:
    found = process(pid)
    return found.born if found else 0


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208


def descendants(roots: set[int]) -> list[Process]:
    everyone = [found for pid in pids() if (found := process(pid))]
    result: list[Process] = []
    parents = roots
    while children := [each for each in everyone if each.parent in parents and each.pid not in roots]:
        result += children
        parents = {child.pid for child in children}
    return result


def send(pid: int, born: int, signal_number: int) -> None:
    if process(pid, born):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal_number)
