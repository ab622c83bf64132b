"""The soak's norms, duplex and each wire's large calls: on two streams, compared with checked results."""

import random
import time
from collections import Counter

import torch

from vllm_overlay.collectives.algorithms import narrow_wire, packed_pair, pipelined
from vllm_overlay.collectives.autotune.self_test import Case
from vllm_overlay.collectives.ops.add_norm import ADD_NORM
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.ops.collective import Shapes
from vllm_overlay.collectives.ops.qk_norm import QK_NORM

_INPUTS = 4
"""Sets of inputs for each algorithm. The slots hold another's data whenever a call begins."""


def _cases(rank, mailboxes):
    shapes, large = (
        (Shapes(256, qk_widths=(64, 8)), 9000) if rank.small else (Shapes(qk_widths=(768, 128)), 1 << 20)
    )
    shape = (rank.copy_engine.memory, *(((2,), 1024) if rank.small else ((8,), 4096)))
    transfers = pipelined.algorithms(mailboxes, *shape)
    for wire in narrow_wire.WIRES:
        transfers += narrow_wire.algorithms(wire, mailboxes, *shape)
    if rank.size == packed_pair.RANKS:
        transfers += packed_pair.algorithms(mailboxes, (2 if rank.small else 16,))
    kinds = [(ALL_REDUCE, each, large) for each in ALL_REDUCE.large_algorithms(mailboxes, transfers)]
    for norm in (ADD_NORM, QK_NORM):
        kinds += [(norm, each, norm.token_bytes(shapes)) for each in norm.mailbox_algorithms(mailboxes)]
    for each in (ALL_REDUCE, ADD_NORM):
        [duplex] = each.duplex_algorithms(mailboxes, (2,))
        kinds.append((each, duplex, each.token_bytes(shapes) * (2 if rank.small else 15)))
    for collective, algorithm, size in kinds:
        for times in range(1, _INPUTS + 1):
            case = Case(mailboxes.launcher, collective, algorithm, shapes, size * times)
            yield case, collective.outputs(case.operands)


def _spoil_tiles(case, rank):
    """Rank 0's tiles no longer pack, so it sends bare rows while the others send headers."""
    parts = case._inputs[0]
    parts[0][::32] *= 2.0**30
    case.operands[0].copy_(parts[rank.number])


class TwoStreams:
    """Checks each case once against the CPU. `made` then counts the calls of each kind."""

    def __init__(self, rank, mailboxes):
        self._script, self._delays = random.Random(0), random.Random(rank.number)
        self._checked, self.made, generator = [], Counter(), torch.Generator().manual_seed(0)
        for case, results in _cases(rank, mailboxes):
            case.refill(generator)
            if narrow_wire.PACKED.name in str(case) and len(self._checked) % 2:
                _spoil_tiles(case, rank)
            case.launch()
            assert case.count_wrong() == 0, str(case)
            self._checked.append((case, [(result, result.clone()) for result in results]))
        self._streams = [torch.cuda.Stream() for _ in range(2)]
        self._tallies = torch.zeros(2, dtype=torch.int64, device=rank.device)
        torch.cuda.synchronize()

    def run_to(self, calls, sabotage=False):
        """Runs all cases, in shuffled rounds, until each kind has had this many calls."""
        while min(self.made.values(), default=0) < calls:
            for number in self._script.sample(range(len(self._checked)), len(self._checked)):
                if self._delays.random() < 0.001:
                    time.sleep(0.002)
                with torch.cuda.stream(self._streams[number % 2]):
                    self._run(*self._checked[number], self._tallies[number % 2], sabotage)
                sabotage = False

    def count_wrong(self):
        torch.cuda.synchronize()
        return int(self._tallies.sum())

    def _run(self, case, results, tally, sabotage):
        case.launch()
        self.made[str(case)] += 1
        if sabotage:
            results[0][0].view(-1)[0] = torch.nan
        for result, expected in results:
            tally += (result != expected).sum()
            result.fill_(torch.nan)


def soak(rank, calls, sabotage=False):
    """This part alone, which emulated GPUs can run. Returns the calls of each kind, and the wrong values."""
    streams = TwoStreams(rank, mailboxes := rank.mailboxes())
    streams.run_to(calls, sabotage)
    wrong = streams.count_wrong()
    mailboxes.abort_state.check()
    return dict(streams.made), wrong
