"""The facts about one machine. None means unknown, never fine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import TypeVar

_Cell = TypeVar("_Cell")
Matrix = tuple[tuple[_Cell | None, ...], ...]
"""Indexed by two positions in Machine.gpus. The diagonal means nothing."""


@dataclass(frozen=True)
class Gpu:
    index: int
    """As nvidia-smi numbers it."""
    name: str | None = None
    uuid: str | None = None
    compute_capability: tuple[int, int] | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    links: Matrix[str] | None = None
    """In the words of `nvidia-smi topo -m`: NV4, PIX, PXB, PHB, NODE, SYS."""
    p2p: Matrix[bool] | None = None
    """Whether the driver claims that one GPU can reach the other's memory."""
    p2p_forced: bool | None = None
    """Whether the driver's options override its own verdict on peer access."""

    @property
    def nvlink_full_mesh(self) -> bool | None:
        if len(self.gpus) < 2:
            return False if self.gpus else None
        return _all([None if link is None else link.startswith("NV") for link in self._pairs(self.links)])

    @property
    def p2p_all_pairs(self) -> bool | None:
        return _all(self._pairs(self.p2p)) if len(self.gpus) > 1 else None

    def select(self, positions: Sequence[int]) -> "Machine":
        """The machine as a group on these GPUs sees it. Ranks that share a GPU repeat its position."""

        def part(matrix: Matrix[_Cell] | None) -> Matrix[_Cell] | None:
            if matrix is None:
                return None
            return tuple(tuple(None if a == b else matrix[a][b] for b in positions) for a in positions)

        gpus = tuple(self.gpus[position] for position in positions)
        return replace(self, gpus=gpus, links=part(self.links), p2p=part(self.p2p))

    def _pairs(self, matrix: Matrix[_Cell] | None) -> list[_Cell | None]:
        return [matrix[a][b] if matrix else None for a, b in permutations(range(len(self.gpus)), 2)]


def _all(facts: Sequence[bool | None]) -> bool | None:
    if False in facts:
        return False
    return None if None in facts else True
