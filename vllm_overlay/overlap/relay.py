"""Runs two halves of a piece in turns. Each hands over to the other once it has launched a collective."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from vllm_overlay.collectives.algorithms.algorithm import Run


class _Abandoned(Exception):
    """The other half has failed."""


class Relay:
    """Both halves compute on the caller's stream, and all their collectives go to one other stream.

    Only one half runs at a time, so every rank launches its collectives in the same order. The second half
    has a thread of its own, since compiled code cannot be suspended otherwise.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A collective's few blocks must not queue behind a GEMM's many.
        self._communication = torch.cuda.Stream(device, priority=-1)
        self._thread = ThreadPoolExecutor(1, "overlay-overlap", torch.cuda.set_device, (device,))
        self._changed = threading.Condition()
        self._turn = 0
        self._ended = [False, False]
        self._error: BaseException | None = None
        self._enter: Callable[[int], object] = lambda _: None
        self._offers: dict[int, Any] = {}
        self._shares: dict[int, Any] = {}

    def close(self) -> None:
        self._thread.shutdown()

    def run(self, work: Callable[[int], Any], enter: Callable[[int], object]) -> list[Any]:
        """Gives work(0) and work(1). `enter` is told whose turn begins. An error in one half ends both."""
        self._turn, self._ended, self._error, self._enter = 0, [False, False], None, enter
        compute, inference = torch.cuda.current_stream(self._device), torch.is_inference_mode_enabled()

        def second() -> Any:
            try:
                with torch.inference_mode(inference), torch.no_grad(), torch.cuda.stream(compute):
                    return self._take_turns(1, work)
            except BaseException as error:  # CUDA may fail before the half begins.
                self._end(1, error)

        later = self._thread.submit(second)
        results = [self._take_turns(0, work), later.result()]
        self._offers, self._shares = {}, {}
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None  # Its frames hold the step's tensors.
        return results

    def detour(self, run: Run) -> Run:
        """Makes a collective run beside the other half's work.

        Its operands come from the compute stream's pool, and live until that stream has waited for it.
        """

        def beside(*operands: Any) -> None:
            compute, done = torch.cuda.current_stream(self._device), torch.cuda.Event()
            self._communication.wait_stream(compute)
            try:
                with torch.cuda.stream(self._communication):
                    run(*operands)
                    done.record()
                self._hand_over()
            finally:
                compute.wait_event(done)

        return beside

    def meet(self, offer: Any, together: Callable[[Any, Any], Sequence[Any]]) -> Any:
        """Waits for the other half's call. The first half then runs `together`, which gives each a share."""
        half = self._turn
        self._offers[half] = offer
        while half not in self._shares:
            if half == 0 and len(self._offers) == 2:
                self._shares = dict(enumerate(together(self._offers.pop(0), self._offers.pop(1))))
            elif self._ended[1 - half]:
                raise RuntimeError("one half of a step ended before an attention that the other has reached")
            else:
                self._hand_over()
        return self._shares.pop(half)

    def _take_turns(self, half: int, work: Callable[[int], Any]) -> Any:
        result = failure = None
        try:
            self._await_turn(half)
            result = work(half)
        except BaseException as error:
            failure = error
        self._end(half, failure)
        return result

    def _end(self, half: int, error: BaseException | None) -> None:
        with self._changed:
            self._error = self._error or error
            self._ended[half] = True
            if self._turn == half:
                self._turn = 1 - half
            self._changed.notify()

    def _hand_over(self) -> None:
        with self._changed:
            half = self._turn
            if not self._ended[1 - half]:
                self._turn = 1 - half
                self._changed.notify()
        self._await_turn(half)

    def _await_turn(self, half: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == half)
        if self._error:
            raise _Abandoned
        self._enter(half)
