"""Checks of what happens when a rank does not show up. Each runs on every rank."""

import os
import signal
import threading
import time

import torch
import torch.distributed as dist

from vllm_overlay.errors import CommunicationError


def outcome(rank, mailboxes, counts, method="two_shot"):
    """Queues the calls as a step would, and then asks as the rank that returns tokens does."""
    try:
        for count in counts:
            source = torch.ones(count, device=rank.device)
            result = torch.empty_like(source)
            mailboxes.all_reduce(method, source, result)
        total = result.cpu()[0].item()
        mailboxes.control.check()
    except CommunicationError as error:
        return type(error).__name__, error.rank, str(error)
    return total


def warmed(rank, deadline):
    mailboxes = rank.mailboxes()
    assert outcome(rank, mailboxes, [8]) == rank.size
    dist.barrier()
    mailboxes.control.set_deadline(deadline)
    return mailboxes


def one_stalls(rank, culprit):
    mailboxes = warmed(rank, deadline=2)
    seen = None if rank.number == culprit else outcome(rank, mailboxes, [1000] * 20)
    dist.barrier()
    return seen or outcome(rank, mailboxes, [1000])


def one_dies(rank, culprit):
    """The deadline is an hour, so only noticing the death ends this."""
    mailboxes = warmed(rank, deadline=3600)
    dist.barrier()
    if rank.number == culprit:
        # The rig would take a silent rank for a failure, so it is killed once it has reported.
        rank.vote.close = lambda: None
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return None
    return outcome(rank, mailboxes, [1000] * 3)


def one_compiles(rank):
    mailboxes = warmed(rank, deadline=2)
    if rank.number == 1:
        mailboxes.control.is_excused = lambda: True
        time.sleep(4)
    return outcome(rank, mailboxes, [1000])


def one_calls_something_else(rank):
    return outcome(rank, warmed(rank, deadline=30), [12 if rank.number == 2 else 8], "one_shot")


def an_early_stage_gives_up(rank):
    """Returns whether work queued behind the call still ran, and what was logged."""
    mailboxes = warmed(rank, deadline=1)
    mailboxes.control.halt_when_stopped()
    ran = None
    if rank.number == 0:
        try:
            ran = bool(outcome(rank, mailboxes, [8]))
        except RuntimeError:
            ran = False
        deadline = time.monotonic() + 10
        while not rank.log and time.monotonic() < deadline:
            time.sleep(0.05)
    dist.barrier()
    return ran, list(rank.log)


def one_is_late(rank):
    """Returns how often the one waiting warp read Control, and for how long it may have waited."""
    mailboxes, started = rank.mailboxes(), time.monotonic()
    time.sleep(rank.number)
    mailboxes.all_reduce("one_shot", *torch.zeros(2, 4))
    return rank.fake.reads_of_the_deadline, time.monotonic() - started
