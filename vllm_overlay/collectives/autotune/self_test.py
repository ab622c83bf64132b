"""Checks at start-up that algorithms give right values on this machine, inside a CUDA graph."""

import time
from collections.abc import Callable, Sequence

import torch

from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.ops.collective import Collective, Shapes
from vllm_overlay.collectives.ops.registry import COLLECTIVES
from vllm_overlay.collectives.runtime.launcher import Launcher
from vllm_overlay.distributed.vote import SetUp
from vllm_overlay.utils import device as gpu

Choice = tuple[Collective, Algorithm, int]
"""An algorithm of a collective, and a size in bytes that it takes."""

_ROUNDS = 5
"""Enough to use every slot with each tag and come round again."""
_CHOSEN_ROUNDS = 2
"""A tensor of that size goes round the slots by itself."""
_LARGEST_CHECKED = 24 << 20
"""A check holds every rank's input on each GPU."""
_LATENESS = 0.002
"""Long enough to take the others' kernels through every stage of waiting."""
_PERIOD = 32_749
"""Longer inputs repeat after this many numbers, and are checked on the GPU. It is prime, so misplaced data
show, and below the size at which torch starts CPU threads, of which every rank would start a full set."""


class Case:
    """One call of one algorithm, and what it must give."""

    def __init__(
        self, launcher: Launcher, collective: Collective, algorithm: Algorithm, shapes: Shapes, size: int
    ) -> None:
        self._rank, self._ranks = launcher.rank, launcher.size
        self._collective, self._algorithm = collective, algorithm
        self.operands = collective.operands(shapes, size, launcher.size, launcher.device)
        self._inputs: list[list[torch.Tensor]] = []
        self._checked_on = launcher.device if self.operands[0].numel() > _PERIOD else torch.device("cpu")

    def __str__(self) -> str:
        return f"{self._collective.name} by {self._algorithm}"

    def refill(self, random: torch.Generator) -> None:
        """Draws new inputs. Every rank draws every rank's, on the CPU, as unlike GPUs draw unlike numbers."""
        self._inputs = []
        for operand in self.operands[: self._collective.inputs]:
            count = operand.numel()
            drawn = [torch.rand(min(count, _PERIOD), generator=random) - 0.5 for _ in range(self._ranks)]
            if not (self._algorithm.sums_in_rank_order or self._algorithm.count_wrong):
                # Small whole numbers survive any order of adding.
                drawn = [(part * 32).round() for part in drawn]
            parts = (part.to(operand.dtype).to(self._checked_on) for part in drawn)
            self._inputs.append(
                [part.repeat(count // len(part) + 1)[:count].view_as(operand) for part in parts]
            )
            operand.copy_(self._inputs[-1][self._rank])

    def launch(self) -> None:
        self._algorithm.run(*self.operands)

    def count_wrong(self) -> int:
        rest = self.operands[self._collective.inputs :]
        seen = (each.to(self._checked_on) if isinstance(each, torch.Tensor) else each for each in rest)
        count = self._algorithm.count_wrong or self._collective.count_wrong
        return count(self._rank, *self._inputs, *seen)


def check_small(
    set_up: SetUp, launcher: Launcher, algorithms_of: Callable[[Collective], list[Algorithm]]
) -> None:
    """Checks algorithms of every collective on small tensors of each number format."""
    with gpu.side_stream(launcher.device), set_up.step("get right values from the kernels"):
        cases = [
            Case(launcher, collective, algorithm, shapes, size)
            for collective in COLLECTIVES
            for algorithm in algorithms_of(collective)
            for shapes, size in collective.self_tests
        ]
        _replay(set_up, launcher, cases, _ROUNDS)


def check_chosen(launcher: Launcher, shapes: Shapes, choices: Sequence[Choice], set_up: SetUp) -> bool:
    """Checks algorithms with the settings that won the timing, each at its own size of the model's rows.

    A size past 24 MiB is checked at that.
    """
    with gpu.side_stream(launcher.device), set_up.step("get right values at the sizes of serving"):
        launcher.abort_state.check()
        for collective, algorithm, size in choices:
            capped = min(size, _LARGEST_CHECKED)
            _replay(set_up, launcher, [Case(launcher, collective, algorithm, shapes, capped)], _CHOSEN_ROUNDS)
    return True


def _replay(set_up: SetUp, launcher: Launcher, cases: Sequence[Case], rounds: int) -> None:
    """Runs the cases with new data and another late rank each round, so a stale or early read cannot pass."""
    random = torch.Generator().manual_seed(0)
    with gpu.captured(*(case.launch for case in cases)) as graph:
        for round_ in range(rounds):
            for case in cases:
                case.refill(random)
            set_up.gather(None)  # or the others would wait for a rank that has failed, and blame its silence
            if round_ % set_up.size == set_up.rank:
                time.sleep(_LATENESS)
            graph.replay()
            wrong = [f"{count} values of {case}" for case in cases if (count := case.count_wrong())]
            launcher.abort_state.check()
            if wrong:
                raise ArithmeticError(f"{wrong[0]} were wrong in round {round_ + 1}")
