"""What the reaper removes and what it spares, around a small stand-in for the front end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from tests.supervision.rig import environment_with, is_alive, wait_for
from vllm_overlay.supervision.files import SHM, Files, remove_abandoned
from vllm_overlay.supervision.process_tree import ProcessTree
from vllm_overlay.supervision.status_table import ADDRESS_VARIABLE
from vllm_overlay.utils import procfs

FRONT_END = """
import mmap, socket, subprocess, sys, time
from vllm_overlay.supervision.supervisor import Supervisor

address, *paths = sys.argv[1:]
tee = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
time.sleep(0.05)
supervisor = Supervisor(300, stop_seconds=5)
listener = socket.socket(socket.AF_UNIX)
listener.bind(address)
maps = []
for path in paths:
    with open(path, "a+b") as file:
        file.truncate(4096)
        maps.append(mmap.mmap(file.fileno(), 0))
daemon = subprocess.check_output("trap '' TERM; setsid sleep 600 >/dev/null & echo $!", shell=True)
print(tee.pid, int(daemon), flush=True)
sys.stdin.read()
supervisor.exit(0)
"""

RAY_ACTOR = """
import json, sys, time
from vllm_overlay.supervision.status_table import StatusTable

address, node, path = sys.argv[1:]
table = StatusTable(address)
table.publish(is_rank=True, node=json.loads(node))
with open(path, "a+b"):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def segment():
    made = []

    def name(prefix="nccl-"):
        made.append(SHM / f"{prefix}{uuid.uuid4().hex}")
        return made[-1]

    yield name
    for path in made:
        path.unlink(missing_ok=True)


def ledger_of(path):
    for ledger in SHM.glob("vllm-overlay-ledger-*"):
        with contextlib.suppress(OSError):
            if str(path) in ledger.read_text():
                return ledger
    return None


@contextlib.contextmanager
def front_end(address, *paths):
    """Yields it, its reaper, a child from before it was a server, and a daemon that it started."""
    command = [sys.executable, "-c", FRONT_END, address, *paths]
    pipe = subprocess.PIPE
    with psutil.Popen(command, env=environment_with({}), stdin=pipe, stdout=pipe) as process:
        tee, daemon = (psutil.Process(int(pid)) for pid in process.stdout.readline().split())
        (reaper,) = set(process.children()) - {tee}
        try:
            wait_for(lambda: ledger_of(paths[-1]) and ledger_of(address), 20, "the ledger")
            yield process, reaper, tee, daemon
        finally:
            for each in filter(is_alive, (process, tee, daemon)):
                each.kill()
            wait_for(lambda: not is_alive(reaper), 30, "the reaper")


def ray_actor(reaper, node, path):
    """Joins the reaper's server as a rank, without being its descendant or having its variables."""
    command = [sys.executable, "-c", RAY_ACTOR, reaper.environ()[ADDRESS_VARIABLE], node, path]
    return psutil.Popen(command, env=environment_with({}), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


either_end = pytest.mark.parametrize(
    "end", [lambda it: it.kill(), lambda it: it.stdin.close()], ids=["killed", "exits"]
)


@either_end
def test_only_what_is_the_servers_goes(tmp_path, segment, end):
    ours, older, users, shared, strangers = segment(), segment(), segment("model-"), segment(), segment()
    older.write_bytes(bytes(4096))
    address = tmp_path / "a socket"
    with front_end(address, users, shared, ours) as (process, reaper, tee, daemon), shared.open():
        strangers.touch()
        ledger = ledger_of(ours)
        end(process)
        wait_for(lambda: not is_alive(reaper), 30, "the reaper")
        assert not is_alive(daemon)
        assert is_alive(tee)
        assert [path for path in (ours, address, ledger) if path.exists()] == []
        assert all(path.exists() for path in (older, users, shared, strangers))


@either_end
def test_a_rank_that_ray_started_on_this_host_goes_with_its_files(tmp_path, segment, end):
    """A record from another host has a pid that may be anyone's here."""
    ranks_file, strangers_file = segment(), segment()
    with (
        front_end(tmp_path / "socket", segment()) as (process, reaper, _, _),
        ray_actor(reaper, "null", ranks_file) as rank,
        ray_actor(reaper, "1", strangers_file) as stranger,
    ):
        assert rank.stdout.readline() and stranger.stdout.readline()
        end(process)
        wait_for(lambda: not is_alive(reaper), 30, "the reaper")
        assert (is_alive(rank), ranks_file.exists()) == (False, False)
        assert (is_alive(stranger), strangers_file.exists()) == (True, True)


def test_a_dead_ranks_pid_does_not_bring_in_the_children_of_its_next_owner():
    command = ["sh", "-c", "exec 3<&0; cat <&3 & echo; wait"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        stranger.stdout.readline()
        born = procfs.birth(stranger.pid)
        found = {}
        for then in (born - 1, born):
            tree = ProcessTree(front_end=0, since=born, marker="NO=MARKER")
            tree.adopt(stranger.pid, then)
            found[then] = len(tree.scan())
    assert found == {born - 1: 0, born: 2}


def test_the_next_start_cleans_up_when_the_reaper_died_too(tmp_path, segment):
    first, second, address = segment(), segment(), tmp_path / "socket"
    with front_end(address, first) as (process, reaper, _, _):
        remove_abandoned()
        ledger = ledger_of(first)
        assert ledger, "A living server's ledger must stay."
        os.kill(process.pid, signal.SIGSTOP)
        reaper.kill()
        process.kill()
        process.wait()
    with front_end(address, second):
        assert not first.exists()
        assert not ledger.exists()


def test_a_damaged_ledger_removes_nothing(tmp_path):
    kept = tmp_path / "psm_kept"
    kept.touch()
    ledger = tmp_path / "vllm-overlay-ledger-x"
    ledger.write_bytes(b'\xff\n7\n["%s", [0, 0]]\n["/dev/sh' % bytes(kept))
    remove_abandoned(tmp_path)
    assert list(Path(tmp_path).iterdir()) == [kept]


def test_a_file_that_took_a_sockets_path_stays(tmp_path):
    files, path = Files(since=0, shm=tmp_path), tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.unlink()
        path.write_text("the user's")
        files.scan([os.getpid()])
    files.remove(os.getpid())
    assert path.read_text() == "the user's"
