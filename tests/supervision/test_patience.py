"""Healthy servers that could be taken for dead or stalled."""

import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from tests.supervision.rig import environment_with
from vllm_overlay.supervision.heartbeat import Heartbeat
from vllm_overlay.supervision.hooks import progress
from vllm_overlay.supervision.stall_detector import MIN_LONG_CALL_SECONDS, StallDetector
from vllm_overlay.supervision.status_table import Record, StatusTable
from vllm_overlay.supervision.verdict import first_death

OUT_OF_DESCRIPTORS = """
import contextlib, os, resource, subprocess, time
from vllm_overlay.supervision import status_table
from vllm_overlay.utils import procfs
from vllm_overlay.supervision.supervisor import Supervisor

supervisor = Supervisor(8, stop_seconds=5)
helper = subprocess.Popen(["sleep", "600"])
supervisor.watch("The helper", helper.pid)
# A slow step, which sends the stall detector looking for work.
slow = status_table.StatusTable(status_table.current().address)
slow.publish(name="Rank 0", phase="step")
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
connections = []
for _ in range(40):
    with contextlib.suppress(OSError):
        while True:
            connections.append(os.open(os.devnull, os.O_RDONLY))
    time.sleep(0.1)
slow.publish(name="")
for each in connections:
    os.close(each)
assert not status_table.current().verdict()

helper.kill()
deadline = time.monotonic() + 20
while not status_table.current().verdict():
    assert time.monotonic() < deadline
    time.sleep(0.1)
supervisor.exit(0)
"""


def test_a_front_end_out_of_descriptors_kills_nobody_and_watches_on():
    command = [sys.executable, "-c", OUT_OF_DESCRIPTORS]
    result = subprocess.run(
        command, env=environment_with({}), capture_output=True, text=True, timeout=60, check=False
    )
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("vllm-overlay: The helper (")


ONE_OF_TWO_ENDS = """
import multiprocessing.connection, os, sys
from vllm_overlay.supervision.supervisor import Supervisor

def serve():
    exec(sys.argv[1])

supervisor = Supervisor(300, stop_seconds=5)
child = multiprocessing.get_context("fork").Process(target=serve)
child.start()
supervisor.watch_replica("API server 1", child)
multiprocessing.connection.wait([child.sentinel])
supervisor.exit(0)
"""


@pytest.mark.parametrize(
    ("ending", "words"),
    [("os._exit(0)", ""), ("os._exit(3)", "failed with status 3"), ("os.kill(os.getpid(), 9)", "died")],
)
def test_an_api_server_is_blamed_unless_it_exits_cleanly(ending, words):
    command = [sys.executable, "-c", ONE_OF_TWO_ENDS, ending]
    result = subprocess.run(
        command, env=environment_with({}), capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode == bool(words)
    assert f") {words}" in result.stderr if words else not result.stderr


def test_a_process_restored_from_a_checkpoint_has_not_died():
    mine = StatusTable().mine
    assert first_death([Record(mine.pid, mine.born - 1000, "Rank 0")]) is None


@pytest.mark.parametrize(("call", "is_timed"), [("collective_rpc", False), ("wake_up", True)])
def test_a_clients_call_may_wait_for_a_trainer(monkeypatch, call, is_timed):
    table, heartbeat = StatusTable(), Heartbeat()
    monkeypatch.setattr(heartbeat, "_table", table)
    monkeypatch.setattr(progress, "_heartbeat", heartbeat)
    rank = Record(table.mine.pid, table.mine.born, "Rank 0", is_rank=True, phase="collective")

    def stalls():
        detector = StallDetector(20)
        return any(detector.stall([*table.read(), rank], MIN_LONG_CALL_SECONDS) for _ in range(3))

    with progress.utility(call):
        assert stalls() == is_timed
    assert stalls()


def test_a_rank_that_holds_the_gil_after_a_long_call_is_not_taken_to_wait_as_it_did_before(monkeypatch):
    table, heartbeat, detector = StatusTable(), Heartbeat(), StallDetector(20)
    monkeypatch.setattr(heartbeat, "_table", table)
    # The last beat came in a slow step's last collective.
    table.publish(name="Rank 0", is_rank=True, thread_id=threading.get_native_id(), communicating=True)
    with heartbeat.long_call():
        pass
    engine = Record(0, 0, "The engine core", phase="step", awaits_ranks=True, node=1)
    for beat in range(10):
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        assert detector.stall([replace(engine, beats=beat), table.mine], 4) is None
