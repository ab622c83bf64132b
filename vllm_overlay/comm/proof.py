"""Proves at start-up that the kernels give right values on this machine, inside a CUDA graph."""

import time
from typing import Protocol

import torch

from vllm_overlay.comm import device as gpu
from vllm_overlay.comm import reference
from vllm_overlay.comm.mailboxes import FORMATS, METHODS, Mailboxes, Method
from vllm_overlay.comm.vote import SetUp

_ROUNDS = 5
"""Enough to use every slot with each tag and come round again."""
_LATENESS = 0.002
"""Long enough to take the others' kernels through every stage of waiting."""
_COUNTS = {torch.bfloat16: (3072, 30_001), torch.float16: (7,), torch.float32: (1500,)}
"""Below the size at which torch starts CPU threads, of which every rank would start a full set."""
_NORM_TOKENS, _NORM_WIDTHS, _EPSILON = 3, (256, 128), 1e-6


class _Case(Protocol):
    def refill(self, random: torch.Generator) -> None: ...
    def launch(self) -> None: ...
    def count_wrong(self) -> int: ...


def prove(set_up: SetUp, mailboxes: Mailboxes) -> None:
    """Each round has new data and another late rank, so a stale or early read cannot pass."""
    with gpu.side_stream(mailboxes.device), set_up.step("get right values from the kernels"):
        cases: list[_Case] = [
            _Sum(mailboxes, method, dtype, count)
            for dtype, counts in _COUNTS.items()
            for count in counts
            for method in METHODS
        ]
        if mailboxes.has_qk_norm:
            cases += [_Norm(mailboxes, dtype) for dtype in FORMATS]
        random = torch.Generator().manual_seed(0)
        with gpu.captured(lambda: [case.launch() for case in cases]) as graph:
            for round_ in range(_ROUNDS):
                for case in cases:
                    case.refill(random)
                set_up.gather(None)
                if round_ % set_up.size == set_up.rank:
                    time.sleep(_LATENESS)
                graph.replay()
                wrong = sum(case.count_wrong() for case in cases)
                mailboxes.control.check()
                if wrong:
                    raise ArithmeticError(f"{wrong} values were wrong in round {round_ + 1}")


def _draw(like: torch.Tensor, ranks: int, random: torch.Generator) -> list[torch.Tensor]:
    """Every rank's input, which every rank can draw alike: on the CPU, as unlike GPUs draw unlike numbers."""
    return [torch.rand(like.shape, generator=random).sub_(0.5).to(like.dtype) for _ in range(ranks)]


class _Sum:
    def __init__(self, mailboxes: Mailboxes, method: Method, dtype: torch.dtype, count: int) -> None:
        self._mailboxes, self._method = mailboxes, method
        self._source = torch.empty(count, dtype=dtype, device=mailboxes.device)
        self._result = torch.empty_like(self._source)

    def refill(self, random: torch.Generator) -> None:
        self._parts = _draw(self._source, self._mailboxes.size, random)
        self._source.copy_(self._parts[self._mailboxes.rank])

    def launch(self) -> None:
        self._mailboxes.all_reduce(self._method, self._source, self._result)

    def count_wrong(self) -> int:
        return reference.count_differences(self._result.cpu(), reference.all_reduce(self._parts))


class _Norm:
    def __init__(self, mailboxes: Mailboxes, dtype: torch.dtype) -> None:
        self._mailboxes = mailboxes
        self._qk = torch.empty(_NORM_TOKENS, sum(_NORM_WIDTHS), dtype=dtype, device=mailboxes.device)
        self._weights = [self._qk.new_empty(width) for width in _NORM_WIDTHS]
        self._results = [self._qk.new_empty(_NORM_TOKENS, width) for width in _NORM_WIDTHS]

    def refill(self, random: torch.Generator) -> None:
        self._parts = _draw(self._qk, self._mailboxes.size, random)
        self._qk.copy_(self._parts[self._mailboxes.rank])
        for weight in self._weights:
            weight.copy_(_draw(weight, 1, random)[0])

    def launch(self) -> None:
        self._mailboxes.qk_norm(self._qk, self._weights, self._results, _EPSILON)

    def count_wrong(self) -> int:
        sides = zip(*(part.split(list(_NORM_WIDTHS), dim=1) for part in self._parts), strict=True)
        return sum(
            reference.count_beyond_rounding(
                result.cpu(), reference.rms_norm(parts, self._mailboxes.rank, weight.cpu(), _EPSILON)
            )
            for parts, weight, result in zip(sides, self._weights, self._results, strict=True)
        )
