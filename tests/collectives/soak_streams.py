"""The norms, duplex and each wire's large calls, on two streams, each compared with a checked result.

usage: python -m tests.collectives.soak_streams CALLS [RANKS ...]      CALLS of each kind, group by group
"""

import json
import random
import sys
import time
from collections import Counter

import torch

from tests.support.rigs import Rig
from vllm_overlay.bench.ranks import mps
from vllm_overlay.collectives.algorithms import narrow_wire, pipelined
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


def soak(rank, calls, sabotage=False):
    """Returns the calls of each kind, and how many values were wrong."""
    mailboxes, generator = rank.mailboxes(), torch.Generator().manual_seed(0)
    script, delays, checked = random.Random(0), random.Random(rank.number), []
    for case, results in _cases(rank, mailboxes):
        case.refill(generator)
        if narrow_wire.PACKED.name in str(case) and len(checked) % 2:
            _spoil_tiles(case, rank)
        case.launch()
        assert case.count_wrong() == 0, str(case)
        checked.append((case, [(result, result.clone()) for result in results]))
    streams = [torch.cuda.Stream() for _ in range(2)]
    tallies, made = torch.zeros(2, dtype=torch.int64, device=rank.device), Counter()
    torch.cuda.synchronize()
    for round_ in range(-(-calls // _INPUTS)):
        for number in script.sample(range(len(checked)), len(checked)):
            case, results = checked[number]
            if delays.random() < 0.001:
                time.sleep(0.002)
            with torch.cuda.stream(streams[number % 2]):
                case.launch()
                made[str(case)] += 1
                for result, expected in results:
                    if sabotage and round_ == number == 0:
                        result.view(-1)[0] += 1
                    tallies[number % 2] += (result != expected).sum()
                    result.fill_(torch.nan)
    torch.cuda.synchronize()
    mailboxes.abort_state.check()
    return dict(made), int(tallies.sum())


def main(calls, groups):
    wrong = 0
    with mps() as variables:
        for ranks in groups:
            results = Rig(real_ranks=range(8), mps=variables or {}).run(soak, ranks, calls, timeout=3600)
            wrong += (found := sum(count for _, count in results))
            print(json.dumps({"ranks": ranks, "calls": results[0][0], "wrong": found}), flush=True)
    return wrong > 0


if __name__ == "__main__":
    from tests.collectives import (
        soak_streams as importable,
    )  # the ranks find functions by their module's name

    sys.exit(importable.main(int(sys.argv[1]), [int(ranks) for ranks in sys.argv[2:]] or [2]))
