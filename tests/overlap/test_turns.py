"""The halves' threads share a core, keep their CPUs, and end with the step whatever happens."""

import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.overlap import streams
from vllm_overlay.overlap.relay import Relay
from vllm_overlay.overlap.turns import Turns

CPUS = os.sched_getaffinity(0)
several_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="one CPU cannot show a pin")


@pytest.fixture
def relay():
    with mock.patch.dict(vars(torch.cuda)):
        streams.install(SimpleNamespace(enqueue=None))
        with closing(Relay(torch.device("cpu"))) as made:
            yield made
        made.close()  # Twice does no harm.
    os.sched_setaffinity(0, CPUS)


def masks_at_work(relay):
    def work(half):
        for _ in range(3):
            seen.append((half, os.sched_getaffinity(0)))
            relay.detour(int)()

    seen = []
    relay.run(work, int)
    return [*seen, (0, os.sched_getaffinity(0))]


@several_cpus
def test_a_sleeper_is_pinned_until_it_has_woken():
    turns = Turns()
    with ThreadPoolExecutor(1) as other:
        sleeper = other.submit(threading.get_native_id).result()
        turns.give(1, sleeper)
        assert len(os.sched_getaffinity(sleeper)) == 1
        other.submit(turns.wait, 1).result()
        assert os.sched_getaffinity(sleeper) == CPUS


@several_cpus
def test_both_halves_work_on_the_cpus_that_the_rank_was_last_allowed(relay):
    def allow():
        for thread in (threading.main_thread(), relay._thread):
            os.sched_setaffinity(thread.native_id, allowed)

    for allowed in ({max(CPUS)}, CPUS):
        relay.run(lambda half: half and allow(), int)  # As `taskset -a` may, in the middle of a step.
        assert masks_at_work(relay) == [(turn % 2, allowed) for turn in range(7)]


def test_the_halves_take_turns_where_pinning_is_forbidden(relay):
    with mock.patch("os.sched_setaffinity", side_effect=PermissionError):
        assert masks_at_work(relay) == [(turn % 2, CPUS) for turn in range(7)]


@pytest.mark.parametrize("first_has_ended", [False, True])
def test_ctrl_c_in_the_second_halfs_turn_ends_both_and_leaves_the_relay_whole(relay, first_has_ended):
    def interrupt(*_):
        heard.set()
        raise KeyboardInterrupt

    def work(half):
        if half:
            while not heard.is_set():  # A signal that comes just before the other sleeps would not wake it.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                heard.wait(1)
            time.sleep(0.05)
            slept.append(half)
        elif first_has_ended:
            return
        relay.detour(int)()
        pytest.fail(f"half {half} went on")

    heard, slept, before = threading.Event(), [], signal.signal(signal.SIGUSR1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        relay.run(work, int)
    signal.signal(signal.SIGUSR1, before)
    assert slept == [1] and masks_at_work(relay) == [(turn % 2, CPUS) for turn in range(7)]


@pytest.mark.parametrize("failed_before", [False, True])
def test_an_exit_at_any_call_that_pins_or_unpins_is_raised_and_leaves_no_pin(relay, failed_before):
    def set_then_exit(*arguments):
        set_affinity(*arguments)
        if threading.current_thread() is threading.main_thread() and next(calls) == place:
            raise SystemExit

    def work(half):
        relay.detour(int)()
        if failed_before and half == 0:
            raise ValueError

    set_affinity = os.sched_setaffinity
    for place in range(4 if len(CPUS) > 1 else 2):  # noqa: B007
        calls = itertools.count()
        with mock.patch("os.sched_setaffinity", set_then_exit), pytest.raises(SystemExit):
            relay.run(work, int)
        assert masks_at_work(relay) == [(turn % 2, CPUS) for turn in range(7)]
