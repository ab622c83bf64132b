"""Fakes streams as unkindly as CUDA allows: a side stream's work runs only once something waits for it."""

import contextlib
import threading
from types import SimpleNamespace

import torch

busy = False


def install(cuda):
    """Returns a list, which gains "sent" when work is put on a side stream and "awaited" when it must run."""
    current, events, timed_event = threading.local(), [], torch.cuda.Event
    pending, enqueue = [], cuda.enqueue

    def run_up_to(count):
        for place, work in enumerate(pending[:count]):
            if work:
                pending[place] = None
                work()

    def wait_event(event):
        events.append("awaited")
        run_up_to(event.count)

    compute = SimpleNamespace(
        wait_event=wait_event, synchronize=lambda: None, query=lambda: not busy, cuda_stream=0
    )

    def set_stream(stream):
        current.is_side = getattr(stream, "is_side", False)

    @contextlib.contextmanager
    def use(stream):
        before = getattr(current, "is_side", False)
        set_stream(stream)
        try:
            yield
        finally:
            current.is_side = before

    def make_stream(device=None, priority=0):
        return SimpleNamespace(is_side=priority < 0, wait_event=lambda _: events.append("sent"))

    def make_event(enable_timing=False):
        event = SimpleNamespace(count=0)
        event.record = lambda _=None: setattr(event, "count", len(pending))
        return timed_event() if enable_timing else event

    cuda.enqueue = lambda work: pending.append(work) if getattr(current, "is_side", False) else enqueue(work)
    vars(torch.cuda).update(
        Stream=make_stream,
        Event=make_event,
        stream=use,
        set_stream=set_stream,
        current_stream=lambda *_: compute,
        set_device=lambda _: None,
        is_current_stream_capturing=lambda: False,
    )
    return events
