"""Collectives of mixed kinds and sizes, each checked on the GPU, with ranks delayed at random.

usage: python -m tests.collectives.soak MILLIONS [RANKS ...]      each RANKS is a group; all run at once

The MILLIONS run in CUDA graphs. Between the graphs, each kind in soak_streams.py gets a call for every 500.
"""

import ctypes
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from tests.collectives.soak_streams import TwoStreams
from tests.support import kernels
from tests.support.rigs import Rig
from vllm_overlay.bench.ranks import gpu_share, mps
from vllm_overlay.collectives.algorithms import pipelined
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.ops.gather_scatter import ALL_GATHER, REDUCE_SCATTER
from vllm_overlay.utils import device as gpu
from vllm_overlay.utils.sizes import cdiv

_CALLS, _QUEUED, _EAGER_EVERY = 1000, 4, 500
_PIECES = (1, 1, 2, 3, 4, 7, 8, 15, 16, 30, 31, 32, 48, 63, 192)
"""Vectors for each rank. One call in 200 is 16 times as long."""


class _Step(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("input", "result", "base", "tally")),
        *((name, ctypes.c_int) for name in ("number", "checked", "made", "kind", "piece")),
    )


def _kinds(mailboxes, copy_engine):
    """Algorithms, each with its number in soak.cu. Those for large tensors are slow here, and come rarely."""
    plain = list(enumerate((ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER)))
    small = [
        (kind, algorithm)
        for kind, each in plain
        for algorithm in each.mailbox_algorithms(mailboxes, (0, 600))
    ]
    small += [(0, algorithm) for algorithm in ALL_REDUCE.duplex_algorithms(mailboxes, (1, 2, 3))]
    transfers = pipelined.algorithms(mailboxes, copy_engine.memory, (1, 3), 256)
    large = [
        (kind, algorithm) for kind, each in plain for algorithm in each.large_algorithms(mailboxes, transfers)
    ]
    [copies] = ALL_REDUCE.large_algorithms(mailboxes, copy_engine.algorithms((8192,)))
    return [*small * 25, *large, (0, copies)]


def soak(rank, collectives, sabotage=False):
    """Returns the collectives checked in graphs, the wrong values, whether a count wrapped, and `made`."""
    mailboxes, script, device = rank.mailboxes(), random.Random(rank.size), rank.device
    # A multiple of four leaves the slots and tags as they are at zero.
    mailboxes.counts.fill_(-4 * (collectives // 64))
    step = kernels.load(rank, Path(__file__).with_suffix(".cu"), "step")
    source, result = torch.zeros(2, 16 * max(_PIECES) * rank.size, 8, dtype=torch.bfloat16, device=device)
    base, tally = torch.zeros(2, 2, dtype=torch.int64, device=device)
    pointers = [tensor.data_ptr() for tensor in (source, result, base, tally)]
    kinds, streams = _kinds(mailboxes, rank.copy_engine), TwoStreams(rank, mailboxes)

    def launch():
        checked, last = 0, (0, 1)
        for number in range(_CALLS + 1):
            kind, algorithm = script.choice(kinds)
            piece = script.choice(_PIECES) * (16 if script.random() < 0.005 else 1)
            made, got = (piece * (1 if kind == short else rank.size) for short in (1, 2))
            job = _Step(*pointers, number, checked, made, *last)
            step.launch(job, cdiv(max(made, checked), 32 * rank.size), 1, gpu.stream_handle(device))
            if number < _CALLS:
                algorithm.run(source[:made], result[:got])
                if sabotage and number == 500:
                    result[0] += 1
            checked, last = got, (kind, piece)
        base.add_(_CALLS)

    queued = []
    with gpu.side_stream(device), gpu.captured(launch) as graph:
        for replay in range(cdiv(collectives, _CALLS)):
            streams.run_to((replay + 1) * _CALLS // _EAGER_EVERY, sabotage and replay == 0)
            mailboxes.launcher.stream()  # Whoever replays a graph orders it after the other streams' calls.
            graph.replay()
            done = torch.cuda.Event()
            done.record()
            queued.append(done)
            # CUDA's own waits spin, and there may be more ranks than cores.
            while len(queued) > _QUEUED and not queued[0].query():
                time.sleep(0.005)
            del queued[:-_QUEUED]
    mailboxes.abort_state.check()
    (checked, wrong), wrapped = tally.tolist(), int(mailboxes.counts[0, rank.number - 1, 0]) > 0
    return checked, wrong + streams.count_wrong(), wrapped, streams.made


def main(millions, groups):
    """Larger groups are slower, and get fewer."""
    weights = [1 / ranks for ranks in groups]

    def run(variables, ranks, weight):
        rig = Rig(real_ranks=range(8), mps=variables, share=gpu_share(sum(groups), torch.cuda.device_count()))
        results = rig.run(soak, ranks, int(millions * 1e6 * weight / sum(weights)) + 1, timeout=3600)
        checked, wrong, wrapped, made = zip(*results, strict=True)
        row = {"ranks": ranks, "collectives": min(checked), "wrong": sum(wrong), "wrapped": all(wrapped)}
        return row, made[0]

    with mps() as variables, ThreadPoolExecutor(len(groups)) as threads:
        rows, made = zip(*threads.map(partial(run, variables or {}), groups, weights), strict=True)
    total = sum(row["collectives"] for row in rows)
    print(json.dumps({"collectives": total, "on_two_streams": sum(made, Counter()), "groups": rows}))
    return any(row["wrong"] or not row["wrapped"] for row in rows)


if __name__ == "__main__":
    from tests.collectives import soak as importable  # the ranks find functions by their module's name

    sys.exit(importable.main(float(sys.argv[1]), [int(ranks) for ranks in sys.argv[2:]] or [2]))
