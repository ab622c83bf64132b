"""How a wire's time depends on the numbers: normal ones, a trained model's, and some that do not pack.

usage: python -m tests.collectives.wire_speed FILE [RANKS ...]

FILE keeps the trained model's activations, and is made if it is absent. Each algorithm takes the setting that
is fastest on normal numbers, as in autotune.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from tests.support.rigs import Rig
from vllm_overlay.bench.ranks import mps
from vllm_overlay.collectives import reference
from vllm_overlay.collectives.algorithms import narrow_wire, packed_pair, pipelined
from vllm_overlay.collectives.autotune.timing import time_calls
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.ops.collective import DUPLEX_TURNS
from vllm_overlay.utils import device as gpu

_SPLIT, _EVERY = 8, 50
_VERBATIM = (5, 10, 50, 100)
_SIZES = (1 << 20, 3 << 20, 24 << 20)


def record(path):
    """Saves what each of 8 ranks sends, for a sample of the tokens in every layer."""
    from tests.collectives import wire_quality
    from tests.support.models import CHAT_MODEL

    def keep(parts):
        sent.append(torch.stack(parts).view(_SPLIT, wire_quality.TOKENS, -1)[:, ::_EVERY].flatten(1))
        return reference.all_reduce(parts)

    sent = []
    wire_quality.measure(CHAT_MODEL, _SPLIT, {"exact": keep})
    torch.save(torch.cat(sent, 1), path)


def _data(rank, path, count):
    normal = torch.randn(count, generator=torch.Generator().manual_seed(rank.number))
    trained = torch.load(path).float().chunk(rank.size)[rank.number].sum(0)
    kinds = {"normal": normal, "trained": trained[torch.arange(count) % len(trained)]}
    chances = torch.rand(count // 32, generator=torch.Generator().manual_seed(_SPLIT))
    for percent in _VERBATIM:
        kinds[f"{percent}% verbatim"] = numbers = normal.clone()
        numbers[::32][chances < percent / 100] *= 2.0**30  # In the same tiles of the sum too.
    return {kind: numbers.to(rank.device, torch.bfloat16) for kind, numbers in kinds.items()}


def time_wires(rank, path, sizes):
    """Gives a row of microseconds for each size and algorithm."""
    mailboxes = rank.mailboxes()
    ways = [pipelined.algorithms, *(partial(narrow_wire.algorithms, wire) for wire in narrow_wire.WIRES)]
    ways = [way(mailboxes, rank.copy_engine.memory) for way in ways]
    if rank.size == packed_pair.RANKS:
        ways.append(packed_pair.algorithms(mailboxes))
    ways = [ALL_REDUCE.large_algorithms(mailboxes, transfers) for transfers in ways]
    ways.append(ALL_REDUCE.duplex_algorithms(mailboxes, DUPLEX_TURNS))

    def rows(set_up):
        for size in sizes:
            data = _data(rank, path, size // 2)
            result = torch.empty_like(data["normal"])
            for grids in ways:
                calls = {each: partial(each.run, data["normal"], result) for each in grids}
                best = min(times := time_calls(set_up, calls, 1, 5), key=times.get)
                calls = {kind: partial(best.run, numbers, result) for kind, numbers in data.items()}
                times = {kind: round(time) for kind, time in time_calls(set_up, calls, 2, 9).items()}
                yield {"ranks": rank.size, "bytes": size, "algorithm": str(best)} | times

    with gpu.side_stream(rank.device):
        found = rank.vote.set_up("timing", lambda set_up: list(rows(set_up)))
    assert found, rank.vote.failures
    return found


def main(path, groups):
    if not path.exists():
        record(path)
    with mps() as variables:
        rig = Rig(real_ranks=range(8), mps=variables or {})
        for ranks in groups:
            print(*map(json.dumps, rig.run(time_wires, ranks, path, _SIZES)[0]), sep="\n")


if __name__ == "__main__":
    from tests.collectives import wire_speed as importable  # the ranks find functions by their module's name

    importable.main(Path(sys.argv[1]), [int(ranks) for ranks in sys.argv[2:]])
