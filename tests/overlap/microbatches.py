"""What test_dbo.py does on each rank: a whole step, and one in vLLM's real microbatch threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from vllm_overlay.collectives.autotune.table import make_table


def _let_ours_win(host):
    for name, timings in host.timings.items():
        for times in timings.values():
            times.update({each: 1e6 for each in times if each.is_baseline})
        host.tables[name] = make_table(timings)


def widest_grid(rank):
    algorithms = rank.overlay.host.algorithms["all_reduce"]
    return max(each.setting for each in algorithms if each.for_large_tensors and not each.many_launches)


def streams_of_our_kernels(rank, schedule):
    """For a whole step, a split one and a whole one again, the stream of each launch of ours."""
    from vllm.v1.worker import ubatching

    compute, comm = (SimpleNamespace(name=name, wait_event=lambda _: None) for name in ("compute", "comm"))
    current, launches, enqueue = threading.local(), {}, rank.cuda.enqueue
    ubatching.current_stream = lambda: getattr(current, "stream", compute)
    torch.cuda.set_stream = lambda stream: setattr(current, "stream", stream)
    torch.Event = lambda: SimpleNamespace(record=lambda _: None)
    _let_ours_win(rank.overlay.host)

    def note_the_stream(work):
        launches[rank.cuda.calls["cuLaunchKernelEx"]] = ubatching.current_stream().name
        enqueue(work)

    rank.cuda.enqueue = note_the_stream

    def layer(value):
        parts = torch.arange(rank.size * 24.0).view(rank.size, 4, 6) + value
        assert torch.equal(rank.group.all_reduce(parts[rank.number].clone()), parts.sum(0))
        assert torch.equal(rank.group.all_gather(parts[rank.number]), torch.cat(list(parts), dim=1))

    def microbatch(context):
        with context:
            layer(context.id)

    def split_step(_):
        ready = threading.Barrier(3)
        contexts = ubatching.make_ubatch_contexts(2, compute, comm, [object(), object()], ready, schedule)
        with ThreadPoolExecutor(2) as threads:
            running = [threads.submit(microbatch, context) for context in contexts]
            ready.wait()
            contexts[0].cpu_wait_event.set()
            for each in running:
                each.result()

    seen = []
    for step in (layer, split_step, layer):
        step(0)
        seen.append(list(launches.values()))
        launches.clear()
    return seen, rank.overlay.fuses_norm
