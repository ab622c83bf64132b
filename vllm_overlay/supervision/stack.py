"""Tells from a thread's Python stack what it is busy with."""

import dis
import re
import sys
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from types import FrameType

# A compiler may wait for work that /proc does not tie to it: that of its pool, or of another server that
# holds the cache's lock. These files are on the stack while compiling, not while the compiled code runs.
COMPILERS = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/async_compile.py",
    "torch/_inductor/codecache.py",
    "torch/_inductor/compile_fx.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/",
    "triton/runtime/build.py",
    "flashinfer/jit/",
    "cutlass/base_dsl/compiler.py",
    "tilelang/engine/",
    "vllm/compilation/compiler_interface.py",
)
LAUNCHERS = ("compiled_graph", "compiled_graph_wrapper", "CompiledKernel")
"""Functions and classes in those files that load or run compiled code. Loading may wait for the GPU."""
COLLECTIVES = (
    "torch/distributed/",
    "vllm/distributed/device_communicators/",
    "vllm/distributed/parallel_state.py",
    "vllm_overlay/collectives/algorithms/",
    "vllm_overlay/collectives/autotune/",
    "vllm_overlay/collectives/ops/",
    "vllm_overlay/collectives/runtime/",
    "vllm_overlay/distributed/",
    "vllm_overlay/p2p/multicast.py",
    "vllm_overlay/p2p/probe.py",
    "vllm_overlay/utils/device.py",
)
ENGINE_QUEUE = "vllm/distributed/device_communicators/shm_broadcast.py"
# These wait for somebody who is not a rank: the engine, or a trainer.
NOT_COLLECTIVES = (ENGINE_QUEUE, "vllm/distributed/weight_transfer/")
SPLIT_STEPS = ("vllm/v1/worker/gpu/ubatch_utils.py", "vllm_overlay/overlap/relay.py")
"""These run a part of a step on another thread, while the rank's own waits."""

_COMPILER, _COLLECTIVE, _NOT_COLLECTIVE = (
    re.compile("|".join("/" + re.escape(path) for path in paths))
    for paths in (COMPILERS, COLLECTIVES, NOT_COLLECTIVES)
)


@dataclass(frozen=True)
class Activity:
    compiling: bool
    communicating: bool
    """In a collective, or waiting for the device, which is where a collective on a GPU is felt."""
    awaits_ranks: bool
    place: str
    in_model: Hashable
    """Where in the model. A loop that polls changes `in_code`, but not this."""
    in_code: Hashable
    in_loop: bool
    """Between two turns of a Python loop, and so not inside a native call."""
    pool_thread_id: int = 0
    """Linux's id of the thread whose result this one waits for. The rest then describes both stacks."""

    @property
    def waiting(self) -> bool:
        """Whether it waits for another process or for the device. That may burn CPU, but is no work."""
        return (self.communicating or self.awaits_ranks) and not self.compiling

    def runs_python(self, before: "Activity | None") -> bool:
        """Whether the thread has run Python since `before`, and not just one native call."""
        return self.in_loop or (before is not None and before.in_code != self.in_code)


def activity(innermost: FrameType, caller: FrameType | None = None) -> Activity:
    """Reads a stack. `caller` is the innermost frame of another thread that waits for this one."""
    frames = [*_outwards(innermost), *_outwards(caller)]
    files = "\n".join(frame.f_code.co_filename for frame in frames if not _launches(frame))
    code = innermost.f_code
    waits = bool(_COLLECTIVE.search(files)) or code.co_name == "synchronize"
    return Activity(
        compiling=bool(_COMPILER.search(files)),
        communicating=waits and not _NOT_COLLECTIVE.search(files),
        awaits_ranks=ENGINE_QUEUE in files,
        place=f"{code.co_name} ({PurePath(code.co_filename).name}:{innermost.f_lineno})"[:100],
        in_model=tuple(mark for frame in frames if (mark := _mark_in_model(frame))),
        in_code=tuple((frame.f_code, frame.f_lineno) for frame in frames),
        in_loop="JUMP_BACKWARD" in dis.opname[code.co_code[innermost.f_lasti]],
    )


def activity_of(thread: int) -> Activity | None:
    """That of the thread, of a pool's that it waits for, or of one that compiles for a part of its step."""
    # They include this frame. In a local of its own they would be a cycle, which keeps the model's tensors.
    return _activity_among(sys._current_frames(), thread)


def _activity_among(frames: dict[int, FrameType], thread: int) -> Activity | None:
    for frame in frames.values():
        in_step = any(each.f_code.co_filename.endswith(SPLIT_STEPS) for each in _outwards(frame))
        if in_step and (part := activity(frame)).compiling:
            return part
    if thread not in frames:
        return None
    if future := _self_in(frames[thread], "Future.result"):
        for each in threading.enumerate():
            theirs = frames.get(each.ident or 0)
            if theirs and getattr(_self_in(theirs, "_WorkItem.run"), "future", None) is future:
                return replace(activity(theirs, frames[thread]), pool_thread_id=each.native_id or 0)
    return activity(frames[thread])


def _self_in(innermost: FrameType, method: str) -> object:
    """The object on which a stack has called this method, or None."""
    calls = (frame for frame in _outwards(innermost) if frame.f_code.co_qualname == method)
    return next((frame.f_locals.get("self") for frame in calls), None)


def _launches(frame: FrameType) -> bool:
    return not set(frame.f_code.co_qualname.split(".")).isdisjoint(LAUNCHERS)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _mark_in_model(frame: FrameType) -> int | None:
    code = frame.f_code
    if code.co_name == "_call_impl":
        # torch's Module.__call__. Layers share their code, so only the object tells them apart.
        return id(frame.f_locals.get("self"))
    # A compiled model has no modules, but generated code with a line for each piece.
    generated = code.co_filename.startswith("<") and not code.co_filename.startswith("<frozen")
    return frame.f_lineno if generated else None
