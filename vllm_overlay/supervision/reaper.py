"""A small process beside the front end that outlives it, and removes what is left of the server."""

import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from vllm_overlay.supervision import status_table
from vllm_overlay.supervision.files import Files
from vllm_overlay.supervision.output import say
from vllm_overlay.supervision.process_tree import ProcessTree
from vllm_overlay.utils import procfs

_SCAN_SECONDS = 0.25
_GRACE_SECONDS = 3
_SWEEP_SECONDS = 14
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from vllm_overlay.supervision.reaper import main; main(*sys.argv[2:])"
)


class Reaper:
    """The front end's handle on the reaper. All the server's processes inherit `marker` (NAME=VALUE)."""

    def __init__(self, marker: str) -> None:
        # Files are stamped by a coarser clock, which lags.
        arguments = (Path(__file__).parents[2], os.getpid(), procfs.ticks(), time.time() - 0.05, marker)
        self._command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, arguments)]
        self._process = self._start()

    def replace_if_dead(self) -> int | None:
        """Starts another reaper if this one has died, and returns the dead one's pid."""
        if self._process.poll() is None:
            return None
        dead, self._process = self._process, self._start()
        return dead.pid

    def sweep(self) -> None:
        """Ends every process of the server but the caller, and removes its files."""
        self.replace_if_dead()
        self._process.send_signal(signal.SIGCONT)
        try:
            self._process.communicate(b"\n", timeout=_SWEEP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # In a session of its own, neither Ctrl-C nor a signal to the server's group reaches it.
        return subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )


def main(front_end_pid: str, since_ticks: str, since_time: str, marker: str) -> None:
    """Runs the reaper: tracks the server until the front end asks or dies, and then removes it."""
    # systemd signals every process of a service at once.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    front_end = int(front_end_pid)
    tree, files = ProcessTree(front_end, int(since_ticks), marker), Files(float(since_time))
    table, asked = status_table.current(), False

    def processes() -> list[int]:
        for record in table.read():
            if record.is_rank and record.is_local:
                tree.adopt(record.pid, record.born)
        return [front_end, *tree.scan()]

    # A forked child keeps the pipe open, so its end alone would not show that the front end has died.
    while os.getppid() == front_end:
        files.scan(processes())
        if select.select([0], [], [], _SCAN_SECONDS)[0]:
            asked = bool(os.read(0, 1))
            break
    files.scan(processes(), thorough=True)
    survivors = tree.end(grace=0 if asked else _GRACE_SECONDS)
    files.remove(front_end)
    for pid in survivors:
        name = procfs.read(pid, "comm").decode(errors="replace").strip()
        say(f"{name} (pid {pid}) outlived SIGKILL, so it is stuck in the kernel or a driver. See dmesg.")
    if not asked:
        say(f"The front end (pid {front_end}) died, so the rest of the server was ended.")
