"""A server's start as a container sees it: as process 1, and with a /dev/shm that has been used before."""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.supervision.rig import START_SECONDS, TINY_QWEN3, environment_with, wait_for
from tests.support.server import CPU_ENVIRONMENT, free_port

UNSHARE = ("unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc")
VLLM = (Path(sys.executable).with_name("vllm"), "serve")
OVERLAY = (sys.executable, "-m", "vllm_overlay", "serve")
MODULE = (sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model")

RESTART = """
import os, subprocess, sys
from vllm_overlay.supervision.files import SHM, Files

subprocess.run(["mount", "-t", "tmpfs", "-o", "size=260m", "tmpfs", SHM], check=True)
if not os.fork():
    files = Files(since=0)
    with (SHM / "psm_queue").open("wb") as queue:
        os.posix_fallocate(queue.fileno(), 0, 40 << 20)
        if sys.argv[1] == "ours":
            files.scan([os.getpid()])
    os._exit(0)
os.wait()
"""
PREFLIGHTS = {
    "serve": """
from vllm_overlay.preflight.hooks import check_command
check_command(["serve", sys.argv[2], "-tp", "2"])
""",
    "library": """
from vllm import EngineArgs
from vllm_overlay.worker.library import check
check(EngineArgs(sys.argv[2], tensor_parallel_size=2))
""",
}


@pytest.fixture(autouse=True, scope="module")
def namespaces():
    try:
        subprocess.run([*UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs `unshare`, and the right to make user, PID and mount namespaces")


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_QWEN3))
    return tmp_path


@contextlib.contextmanager
def process_1(*command):
    """Yields `unshare`, which passes on its exit status, and the process itself."""
    environment = environment_with(CPU_ENVIRONMENT | {"VLLM_OVERLAY_PREFLIGHT": "on"})
    with psutil.Popen([*UNSHARE, *map(str, command)], env=environment) as unshare:
        try:
            yield unshare, wait_for(unshare.children, 30, "process 1")[0]
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                unshare.kill()


@pytest.mark.server
@pytest.mark.parametrize("command", [VLLM, OVERLAY, MODULE], ids=["vllm", "vllm-overlay", "module"])
def test_sigterm_during_the_imports_ends_process_1(model, command):
    with process_1(*command, model, "--host", "127.0.0.1", "--port", free_port()) as (unshare, server):
        wait_for(lambda: "libtorch" in Path(f"/proc/{server.pid}/maps").read_text(), START_SECONDS, "torch")
        server.terminate()
        assert unshare.wait(60) == 128 + signal.SIGTERM


@pytest.mark.server
def test_sigterm_is_kept_while_our_command_becomes_vllms(model):
    with process_1(*OVERLAY, model, "--host", "127.0.0.1", "--port", free_port()) as (unshare, server):
        while "vllm.entrypoints.cli.main" not in server.cmdline():
            assert unshare.poll() is None
        server.terminate()
        assert unshare.wait(60) == 128 + signal.SIGTERM


@pytest.mark.server
def test_sigterm_during_the_fit_ends_process_1(model):
    port = free_port()
    with process_1(*VLLM, model, "--host", "127.0.0.1", "--port", port) as (unshare, server):

        def is_sizing():
            with contextlib.suppress(psutil.NoSuchProcess):
                children = [each.cmdline() for each in server.children()]
                return any("reaper" in " ".join(each) for each in children) and server.cmdline() in children

        wait_for(is_sizing, START_SECONDS, "the fit")
        server.terminate()
        assert unshare.wait(60) == 130


@pytest.mark.parametrize("start", PREFLIGHTS)
@pytest.mark.parametrize(("owner", "status"), [("ours", 0), ("another program's", 1)])
def test_what_a_killed_server_left_in_dev_shm_does_not_stop_the_next(model, start, owner, status):
    environment = environment_with(CPU_ENVIRONMENT | {"VLLM_OVERLAY_PREFLIGHT": "on"})
    command = [*UNSHARE, sys.executable, "-c", RESTART + PREFLIGHTS[start], owner, model]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=120, check=False
    )
    assert result.returncode == status, result.stderr
    assert ("/dev/shm has 220" in result.stderr) == bool(status)
