"""What counts as work, with a real process, its real heartbeat and the real stall detector."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.supervision.rig import environment_with, wait_for
from vllm_overlay.supervision.stall_detector import StallDetector
from vllm_overlay.supervision.status_table import StatusTable

TIMEOUT = 3
RANK = """
import ctypes, itertools, mmap, os, subprocess, sys, tempfile, threading, time
from concurrent.futures import ThreadPoolExecutor
from vllm_overlay.supervision.status_table import StatusTable
from vllm_overlay.supervision.heartbeat import Heartbeat

def spin(library=ctypes.CDLL):
    "As CUDA waits: in one native call, on the CPU, touching no new memory. PyDLL keeps the GIL."
    libc, lock = library(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    for _ in range(2):
        libc.pthread_spin_lock(ctypes.byref(lock))

def synchronize():
    while True: pass

def allocate():
    "In one native call that keeps the GIL."
    all(map(bytearray, itertools.repeat(40 << 20)))

def queue_requests(queued=[]):
    while True:
        queued.append(os.urandom(4 << 20))
        time.sleep(0.4)

def thread(target):
    threading.Thread(target=target).start()

def compute():
    for _ in itertools.count(): pass

def start_pool():
    global pool
    pool = ThreadPoolExecutor(2)
    list(pool.map(time.sleep, (0.1, 0.1)))

def child():
    subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])

def poll():
    while True:
        print("Still waiting.")
        time.sleep(0.05)

def copy_a_file():
    with open(sys.executable, "rb", buffering=0) as file:
        while True:
            os.pread(file.fileno(), 8192, 0)
            time.sleep(0.05)

address, timeout, has_device, before, during = sys.argv[1:]
exec(before)
time.sleep(0.1)
heartbeat = Heartbeat()
heartbeat.step()
identity = {"name": "Rank 0", "is_rank": True, "has_device": has_device == "True"}
heartbeat.start(StatusTable(address), float(timeout), all_peers_here=True, **identity)
exec(during)
time.sleep(600)
"""

# The name of each case: whether it has a GPU, what it does before the step, and what it does in it.
WORK = {
    "computes with the GIL held": (False, "", "spin(ctypes.PyDLL)"),
    "computes in native code": (False, "", "spin()"),
    "computes in Python beside a GPU": (True, "", "compute()"),
    "allocates with the GIL held beside a GPU": (True, "", "allocate()"),
    "reads slowly": (True, "", "copy_a_file()"),
    "waits to open a file": (True, "os.mkfifo('slow')", "open('slow')"),
    "waits to read a file": (True, "os.mkfifo('slow')", "os.read(os.open('slow', os.O_RDWR), 1)"),
    "waits for a new thread": (True, "", "thread(copy_a_file)"),
    "waits for a new child": (True, "", "child()"),
    "waits for an older pool that reads": (True, "start_pool()", "pool.submit(copy_a_file).result()"),
    "waits for an older pool that computes": (True, "start_pool()", "pool.submit(compute).result()"),
}
NO_WORK = {
    "sleeps": (False, "", ""),
    "polls and logs": (False, "", "poll()"),
    "waits on a pipe": (False, "", "os.read(os.pipe()[0], 1)"),
    "spins in synchronize": (False, "", "synchronize()"),
    "spins in a collective": (False, "", "exec(compile('spin()', '/torch/distributed/c10d.py', 'exec'))"),
    "spins in any call to the GPU": (True, "", "spin()"),
    "spins in a launch that keeps the GIL": (True, "", "spin(ctypes.PyDLL)"),
    "has a thread that waits for the GPU": (True, "", "thread(spin)"),
    "has an older thread that is busy": (False, "thread(spin)", ""),
    "spins while an older thread allocates": (True, "thread(queue_requests)", "spin()"),
    "has an older child that is busy": (False, "child()", ""),
    "waits for a pool that waits for the GPU": (True, "start_pool()", "pool.submit(spin).result()"),
    "waits for a pool in synchronize": (False, "start_pool()", "pool.submit(synchronize).result()"),
    "waits for a pool that is busy for another": (
        True,
        "start_pool(); pool.submit(copy_a_file)",
        "pool.submit(time.sleep, 600).result()",
    ),
}


def seconds_until_verdict(folder, has_device, before, during):
    """On the detector's own clock. None if there is no verdict in two timeouts."""
    table, detector = StatusTable(), StallDetector(TIMEOUT)
    command = [sys.executable, "-c", RANK, table.address, str(TIMEOUT), str(has_device), before, during]
    options = {"cwd": folder, "env": environment_with({}), "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **options) as rank:
        try:
            wait_for(table.read, 60, "the rank")
            for tick in range(10 * TIMEOUT):
                time.sleep(0.2)
                records = table.read()
                records[0].phase = "step"  # A rank that keeps the GIL from the start never gets to say so.
                if detector.stall(records, elapsed=0.2):
                    return tick * 0.2
            assert rank.poll() is None
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with ThreadPoolExecutor(3) as pool:
        yield {
            name: pool.submit(seconds_until_verdict, tmp_path_factory.mktemp("rank"), *case)
            for name, case in (WORK | NO_WORK).items()
        }


@pytest.mark.parametrize("name", WORK)
def test_work_is_no_hang(outcomes, name):
    assert outcomes[name].result() is None


@pytest.mark.parametrize("name", NO_WORK)
def test_anything_else_is_a_hang_at_the_timeout(outcomes, name):
    assert outcomes[name].result() == pytest.approx(TIMEOUT, abs=1.5)
