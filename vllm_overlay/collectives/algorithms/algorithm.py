"""One way of running a collective, with one setting."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

Run = Callable[..., object]
"""Takes a collective's operands, in the order of its record, and runs on the current stream."""
LARGE_BYTES = 1 << 20
"""From here on a tensor counts as large."""
Transfer = Callable[[torch.dtype, int, int, int, int], None]
"""Moves a large tensor, which is one piece for each rank: (dtype, pieces, sums, all_sums, bytes in a piece).

The three in the middle are addresses. Each rank sums its own piece of every rank's `pieces`; if that is 0,
`sums` holds the result already. All ranks' results then go to `all_sums`; if that is 0, each to its `sums`.
"""


@dataclass(frozen=True)
class Algorithm:
    name: str
    """What the log calls it. The settings of one algorithm share it, and are listed together."""
    run: Run = field(compare=False, repr=False)
    setting: int = 0
    """What autotune varies among algorithms of one name: a poll delay, turns, a grid or a chunk."""
    sums_in_rank_order: bool = True
    """Whether it adds in fp32, in rank order, and rounds once. All that do give the same bits."""
    count_wrong: Callable[..., int] | None = field(default=None, compare=False, repr=False)
    """A reference of its own, in place of its collective's, where it loses bits by design."""
    narrow_wire: bool = False
    """Whether it sends fewer bytes than the tensor has. Only a Transfer with all its stages can."""
    peer_memory: bool = False
    for_large_tensors: bool = False
    """Whether it is a Transfer, which is timed only from LARGE_BYTES."""
    min_bytes: int = 0
    max_bytes: float = math.inf
    """It is neither timed nor chosen outside these."""
    catches_up_by: int = 64 << 10
    """Up to this size it is timed however far behind it has been."""
    many_launches: bool = False
    """Whether it takes many calls to CUDA, which only a graph hides."""
    composite: bool = False
    """Whether it calls other collectives, and does the rest of its work on this rank alone."""
    is_fallback: bool = False
    """Whether it gets every size at which no other has been shown faster."""
    is_baseline: bool = False
    """Whether it is vLLM's own way, to which a call is then left."""

    @property
    def packs(self) -> bool:
        """Whether it sends fewer bytes and loses no bit, so that its time depends on the numbers."""
        return self.narrow_wire and not self.count_wrong

    def __str__(self) -> str:
        return f"{self.name}/{self.setting}"
