"""Where the processes of one server say what they are doing.

The status table is a memfd of the front end, so it needs no room in /dev/shm and leaves no file.
Each process rewrites one fixed-size slot, and anyone may read them all.
"""

import json
import os
import threading
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_overlay.utils import anonymous_file, procfs
from vllm_overlay.utils.descriptor import opened

ADDRESS_VARIABLE = "_VLLM_OVERLAY_STATUS_TABLE"
"""Set by the front end for its descendants. Not a setting."""

_SLOT_BYTES = 12288
_LONGEST_TEXT = 600
"""Characters. JSON spends up to 12 bytes on one, and a record holds one long text."""

Phase = Literal["idle", "step", "long_call", "collective"]
"""A long call (starting, sleeping, loading weights) may take any time, unless it waits in a collective."""


@dataclass
class Record:
    """What one process says of itself."""

    pid: int
    born: int
    name: str = ""
    """What the log calls this process. Only a process with a name is watched."""
    engine: int = 0
    """The data-parallel engine that it belongs to."""
    instance: str = ""
    """vLLM's id of the engine's configuration. One program may have several engines."""
    is_rank: bool = False
    stage: int = 0
    """Its place in the pipeline."""
    has_peers: bool = False
    in_lockstep: bool = False
    """Whether all engines step together, as those of a MoE model do."""
    has_device: bool = False
    thread_id: int = 0
    """Linux's id of the thread that is watched."""
    deadline_resets: tuple[tuple[str, int, int], ...] = ()
    """For each group a path, its inode and a word's offset. A change there restarts its deadlines."""

    phase: Phase = "long_call"
    open_ended: bool = False
    """The long call is a client's call, whose collectives may wait for an outsider such as a trainer."""
    serving: bool = False
    beats: int = 0
    calls: int = 0
    """Steps for an engine; for a rank, the engine's calls, which every rank gets alike."""
    call_began: int = 0
    """Shortly before the latest call, in clock ticks since boot."""
    collectives: int = 0
    moves: int = 0
    """Rises as one long step goes from layer to layer."""
    compiling: bool = False
    communicating: bool = False
    awaits_ranks: bool = False
    runs_python: bool = False
    pool_thread_id: int = 0
    """Linux's id of a thread whose result the watched one waits for."""
    place: str = ""
    """The innermost function of a step that is slow."""

    ended_at: float | None = None
    """On the monotonic clock, which all processes share."""
    ending: str = ""
    timed_out: bool = False
    kills: list[str] = field(default_factory=list)
    """The ids of the ranks that an engine core is killing, whose deaths are therefore no cause."""
    is_supervisor: bool = False
    is_verdict: bool = False
    """Set by the front end once the server has failed."""

    node: int | None = None
    """Set, with what follows, by another host. The pid means nothing on this one."""
    died: bool = False
    stopped: bool = False
    at_work: bool = False

    plan: str | None = None
    failed_alone: int = 0
    listening_since: float | None = None
    """When an API server began to answer, in Unix time."""
    fell_back: bool = False
    int8_wire: bool = False
    overlap_from_tokens: int = 0
    speedups: dict[str, float] | None = None
    """NCCL's time for an all-reduce over ours, by its bytes."""
    gpu: str = ""
    link: dict[str, int | None] | None = None
    """That GPU's PCIe link, by the ends of its metrics' names."""

    @property
    def is_local(self) -> bool:
        return self.node is None

    @property
    def id(self) -> str:
        return f"{self.node}:{self.pid}"


def one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


class StatusTable:
    """One process's handle on the table at `address`. Without an address, it makes a new table."""

    def __init__(self, address: str | None = None) -> None:
        self._fd = os.open(address, os.O_RDWR) if address else anonymous_file.create("vllm-overlay-status")
        weakref.finalize(self, os.close, self._fd).atexit = False
        self.address = address or f"/proc/{os.getpid()}/fd/{self._fd}"
        self.joined = address is not None
        self.mine = Record(os.getpid(), procfs.birth(os.getpid()))
        self._lock = threading.RLock()
        self._seen: dict[int, Record] = {}
        self.mirrored: dict[str, StatusTable] = {}
        # Appending is atomic, so no two processes get the same slot.
        with opened(f"/proc/self/fd/{self._fd}", os.O_WRONLY | os.O_APPEND) as appender:
            os.write(appender, bytes(_SLOT_BYTES))
            self._offset = os.lseek(appender, 0, os.SEEK_CUR) - _SLOT_BYTES

    def publish(self, **changes: Any) -> None:
        with self._lock:
            vars(self.mine).update(changes)
            body = json.dumps(vars(self.mine)).encode()
            os.pwrite(self._fd, b"%08x%s\n" % (zlib.crc32(body), body), self._offset)

    def mirror(self, record: Record) -> None:
        """Publishes the record of a process on another host, in a slot of its own."""
        if record.id not in self.mirrored:
            self.mirrored[record.id] = StatusTable(self.address)
        self.mirrored[record.id].publish(**vars(record))

    def count_failed_alone(self) -> None:
        """Counts a request that failed alone. Call it in one process, not in every rank."""
        with self._lock:
            self.publish(failed_alone=self.mine.failed_alone + 1)

    def read(self) -> list[Record]:
        """Every process's record. A slot that is being written reads as it did the last time."""
        with self._lock:
            content = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
            for offset in range(0, len(content), _SLOT_BYTES):
                line = content[offset : offset + _SLOT_BYTES].partition(b"\n")[0]
                if line[:8] == b"%08x" % zlib.crc32(line[8:]):
                    self._seen[offset] = Record(**json.loads(line[8:]))
            return list(self._seen.values())

    def verdict(self) -> Record | None:
        return next((record for record in self.read() if record.is_verdict), None)


_table: StatusTable | None = None


def current() -> StatusTable:
    """The status table of this process's server. Outside a server, a status table that nobody else reads."""
    global _table
    if _table is None or _table.mine.pid != os.getpid():
        address = os.environ.get(ADDRESS_VARIABLE, "")
        try:
            # The variable can outlive its server, and the path then names some other file.
            is_table = "vllm-overlay-status" in os.readlink(address)  # noqa: PTH115
            _table = StatusTable(address if is_table else None)
        except OSError:
            _table = StatusTable()
    return _table


def create() -> StatusTable:
    """Starts a new server's status table, for this process and those that it starts."""
    global _table
    _table = StatusTable()
    os.environ[ADDRESS_VARIABLE] = _table.address
    return _table
