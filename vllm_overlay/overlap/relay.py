"""Runs two halves of a piece in turns. Each hands over to the other once it has launched a collective."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from vllm_overlay.collectives.algorithms.algorithm import Run
from vllm_overlay.overlap.turns import Turns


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
        self._ready, self._done = torch.cuda.Event(), (torch.cuda.Event(), torch.cuda.Event())
        self._turns = Turns()
        self._second: Callable[[], None] | None = None
        self._ended = [False, False]
        self._error: BaseException | None = None
        self._enter: Callable[[int], object] = lambda _: None
        self._offers: dict[int, Any] = {}
        self._shares: dict[int, Any] = {}
        self._caller = threading.current_thread()
        self._thread = threading.Thread(target=self._serve, name="overlay-overlap", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._second = None
            self._give(1)
            self._thread.join()

    def run(self, work: Callable[[int], Any], enter: Callable[[int], object]) -> list[Any]:
        """Gives work(0) and work(1). `enter` is told whose turn begins. An error in one half ends both."""
        compute, inference = torch.cuda.current_stream(self._device), torch.is_inference_mode_enabled()
        results = [None, None]

        def half(number: int) -> None:
            self._resume(number)
            results[number] = work(number)

        def second() -> None:
            torch.cuda.set_device(self._device)
            with torch.inference_mode(inference), torch.no_grad(), torch.cuda.stream(compute):
                half(1)

        self._ended, self._error, self._enter, self._second = [False, False], None, enter, second
        self._caller = threading.current_thread()
        self._attempt(partial(half, 0))
        self._despite_signals(self._end_first_half)
        self._offers, self._shares, self._second = {}, {}, None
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
            compute, done = torch.cuda.current_stream(self._device), self._done[self._turns.current]
            self._ready.record(compute)
            self._communication.wait_event(self._ready)
            torch.cuda.set_stream(self._communication)
            try:
                run(*operands)
            finally:
                torch.cuda.set_stream(compute)
            done.record(self._communication)
            try:
                self._hand_over()
            finally:
                compute.wait_event(done)

        return beside

    def meet(self, offer: Any, together: Callable[[Any, Any], Sequence[Any]]) -> Any:
        """Waits for the other half's call. The first half then runs `together`, which gives each a share."""
        half = self._turns.current
        self._offers[half] = offer
        while half not in self._shares:
            if half == 0 and len(self._offers) == 2:
                self._shares = dict(enumerate(together(self._offers.pop(0), self._offers.pop(1))))
            elif self._ended[1 - half]:
                raise RuntimeError("one half of a step ended before an attention that the other has reached")
            else:
                self._hand_over()
        return self._shares.pop(half)

    def _serve(self) -> None:
        """Runs each second half. A turn without one ends the thread."""
        self._turns.wait(1)
        while self._second:
            self._attempt(self._second)
            self._ended[1] = True
            self._give(0)
            self._turns.wait(1)

    def _end_first_half(self) -> None:
        """Returns once the second has ended too."""
        self._turns.wait(0)
        self._ended[0] = True
        if not self._ended[1]:
            self._give(1)
            self._turns.wait(0)

    def _hand_over(self) -> None:
        half = self._turns.current
        if not self._ended[1 - half]:
            self._give(1 - half)
            self._despite_signals(partial(self._turns.wait, half))
        self._resume(half)

    def _give(self, half: int) -> None:
        native_id = (self._thread if half else self._caller).native_id
        assert native_id
        self._turns.give(half, native_id)

    def _attempt(self, work: Callable[[], None]) -> bool:
        """Keeps the step's first error, or a later request to exit: vLLM raises that only once."""
        try:
            work()
        except BaseException as error:
            if self._error is None or not isinstance(error, Exception):
                self._error = error
            return False
        return True

    def _despite_signals(self, wait: Callable[[], None]) -> None:
        """A signal's exception fails the step, but only once the other half has stopped."""
        while not self._attempt(wait):
            pass

    def _resume(self, half: int) -> None:
        if self._error:
            raise _Abandoned
        self._enter(half)
