"""The little that the collectives need of torch.cuda: a GPU's size, streams and graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return major * 10 + minor


def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def stream_handle(device: torch.device) -> int:
    """What Triton and Inductor call too: torch.cuda.current_stream costs as much as a launch."""
    return int(torch._C._cuda_getCurrentRawStream(device.index))


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Runs the block on a stream that can be captured, with the GPU idle before and after."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


@contextmanager
def captured(work: Callable[[], object]) -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike torch.cuda.graph it collects no garbage, which takes a worker a large part of a second."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    try:
        yield graph
    finally:
        # NCCL cannot be shut down while a graph of its calls lives.
        torch.cuda.current_stream().synchronize()
        graph.reset()


def replay_microseconds(graph: torch.cuda.CUDAGraph, replays: int) -> list[float]:
    """The time of each replay. One more goes first, untimed, and brings the ranks into step."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) * 1000 for start, end in pairwise(events)]
