"""The constants and structures of csrc/, as the host sees them. A test compares the two."""

from ctypes import Structure, c_float, c_int, c_uint32, c_uint64
from enum import IntEnum

MAX_RANKS = 8
LANES = 32
VECTOR_BYTES = 16
PAYLOAD = 31
SLOTS = 2

MAX_BLOCKS = 256
"""How many blocks an inbox has slots for."""


def inbox_bytes(ranks: int) -> int:
    return MAX_BLOCKS * ranks * SLOTS * LANES * VECTOR_BYTES


class Fault(IntEnum):
    LATE = 1
    GONE = 2
    OTHER_CALL = 3


class Control(Structure):
    _fields_ = (
        ("stopped", c_uint64),
        ("deadline", c_uint64),
        ("excuses", c_uint64),
        ("halts", c_uint64),
        ("gone", c_uint64 * MAX_RANKS),
        ("faults", c_uint64 * MAX_RANKS * MAX_RANKS),
    )


class Group(Structure):
    _fields_ = (
        ("inboxes", c_uint64 * MAX_RANKS),
        ("control", c_uint64),
        ("counts", c_uint64),
        ("rank", c_int),
        ("size", c_int),
    )


class AllReduce(Structure):
    _fields_ = (("input", c_uint64), ("output", c_uint64), ("bytes", c_uint64), ("call", c_uint32))


class QkNorm(Structure):
    _fields_ = (
        ("qkv", c_uint64),
        ("weights", c_uint64 * 2),
        ("outputs", c_uint64 * 2),
        ("tokens", c_int),
        ("stride", c_int),
        ("widths", c_int * 2),
        ("epsilon", c_float),
        ("call", c_uint32),
    )
