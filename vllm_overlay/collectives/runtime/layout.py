"""The constants and structures of csrc/mailbox.cuh, as the host sees them. A test compares the two."""

from collections.abc import Sequence
from ctypes import Structure, c_int, c_uint32, c_uint64
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

from vllm_overlay.plan.decide import MAX_RANKS

MAX_WARPS = 32
LANES = 32
VECTOR_BYTES = 16
PAYLOAD = 31
TILE_BYTES = 64
SLOTS = 2

MAX_WARP_GROUPS = 256
"""How many warp groups an inbox has slots for, however many the ranks."""
MAX_DUPLEX_WARP_GROUPS = MAX_WARP_GROUPS // 2
"""The same for a duplex kernel, whose warps have two channels each."""
INBOX_BYTES = MAX_WARP_GROUPS * MAX_RANKS * SLOTS * LANES * VECTOR_BYTES


def inbox_room(ranks: int) -> int:
    """How many warp groups an inbox has slots for, with this many ranks."""
    return MAX_WARP_GROUPS * MAX_RANKS // ranks


class Fault(IntEnum):
    LATE = 1
    PEER_EXITED = 2
    OTHER_CALL = 3


class AbortState(Structure):
    _fields_ = (
        ("stopped", c_uint64),
        ("deadline", c_uint64),
        ("deadline_resets", c_uint64),
        ("halts", c_uint64),
        ("peer_exited", c_uint64 * MAX_RANKS),
        ("faults", c_uint64 * MAX_RANKS * MAX_RANKS),
    )


class Group(Structure):
    _fields_ = (
        ("outboxes", c_uint64 * MAX_RANKS),
        ("inboxes", c_uint64 * MAX_RANKS),
        ("abort_state", c_uint64),
        ("counts", c_uint64),
        ("rank", c_int),
        ("size", c_int),
    )


class Call(Structure):
    _fields_ = (("op_tag", c_uint32), ("poll_delay", c_uint32))


class Job(Structure):
    """The arguments of one launch. Every kernel takes a Group and one of these."""

    _fields_: ClassVar[Sequence[tuple[str, Any]]] = (("call", Call),)


def fields(kind: type, names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, kind) for name in names.split())


@dataclass(frozen=True)
class KernelSpec:
    """A kernel of csrc/`file`.cu."""

    name: str
    file: str
    job: type[Job]
    per_format: bool = True
    """Whether it exists once for each number format, which then ends its symbol."""
    formats: tuple[str, ...] = ("bfloat16", "float16", "float32")
    """The number formats that it takes."""
    launches_early: bool = True
    """Whether it starts with pdl_prologue, and so may be launched while its predecessor runs."""
    communicates: bool = True
    """Whether it uses the mailboxes, and so must follow the rank's earlier collectives on any stream."""
