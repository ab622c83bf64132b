"""A real vLLM server on the CPU back end.

    with serve(model, "-tp", "2", env={"NAME": "value"}) as server:
        tokens = server.greedy_tokens([1, 2, 3], 8)

`serve` waits until it answers and `launch` does not. Both end every process that it started.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.support.installs import stock_copy

VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
OVERLAY = (sys.executable, "-m", "vllm_overlay", "serve")
START_SECONDS = 600

# These go before a test's own arguments, and vLLM takes the last of a repeated flag.
SMALL_ARGUMENTS = (
    *("--enforce-eager", "--max-model-len", "256", "--max-num-seqs", "4", "--max-num-batched-tokens", "256"),
    *("--kv-cache-memory-bytes", str(256 << 20), "--gpu-memory-utilization", "0.2"),
)
CPU_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_ALWAYS = {"VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": None}
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Reply:
    status: int
    text: str

    def json(self):
        return json.loads(self.text)


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    """The API server. Its pid is also the id of the process group of everything that it starts."""
    port: int
    log_path: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        """stdout and stderr of every process, so far."""
        return self.log_path.read_text(errors="replace")

    def get(self, path, timeout=60):
        return self._request(path, None, timeout)

    def post(self, path, body, timeout=120):
        """An HTTP error is a Reply too."""
        return self._request(path, json.dumps(body).encode(), timeout)

    def greedy_tokens(self, prompt, count):
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        reply = self.post("/v1/completions", body | {"return_token_ids": True})
        assert reply.status == 200, reply.text
        return reply.json()["choices"][0]["token_ids"]

    def wait_until_ready(self, timeout=START_SECONDS):
        self._wait("be ready", self._is_healthy, timeout)

    def wait_for_log(self, pattern, timeout=START_SECONDS):
        """Returns the first match of this regular expression."""
        return self._wait(f"log {pattern!r}", lambda: re.search(pattern, self.log), timeout)

    def _wait(self, what, condition, timeout):
        deadline = time.monotonic() + timeout
        while True:
            status = self.process.poll()
            if result := condition():
                return result
            assert status is None, f"The server exited with {status}, and did not {what}."
            assert time.monotonic() < deadline, f"The server did not {what} within {timeout} s."
            time.sleep(0.25)

    def _is_healthy(self):
        with contextlib.suppress(OSError):
            return self.get("/health", timeout=5).status == 200

    def _request(self, path, data, timeout):
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            response = _NO_PROXY.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Reply(response.status, response.read().decode())


@contextlib.contextmanager
def launch(model, *arguments, env=None, command=VLLM, stock=False, small=True):
    """Starts `command MODEL ARGUMENTS` on a free port, and prints its log at the end.

    env: variables to add; None as a value unsets one.
    stock: run on an unpatched copy of vLLM.
    small: add SMALL_ARGUMENTS and CPU_ENVIRONMENT. Nothing compiles without --no-enforce-eager.
    """
    with tempfile.TemporaryDirectory(prefix="server-") as folder:
        environment = os.environ | _ALWAYS | (CPU_ENVIRONMENT if small else {})
        if small and "--no-enforce-eager" not in arguments:
            environment["TORCHDYNAMO_DISABLE"] = "1"  # Or some layers compile during the first request.
        environment |= env or {}
        if stock:
            paths = [stock_copy(Path(folder, "stock")).root, environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        port, log_path = free_port(), Path(folder, "log")
        words = [*command, model, "--host", "127.0.0.1", "--port", port, *(SMALL_ARGUMENTS if small else ())]
        with log_path.open("ab") as log:
            process = subprocess.Popen(
                [str(word) for word in (*words, *arguments)],
                env={name: str(value) for name, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        server = Server(process, port, log_path)
        try:
            yield server
        finally:
            _end_group(process)
            print(server.log)


@contextlib.contextmanager
def serve(model, *arguments, **options):
    """`launch`, and wait until the server answers."""
    with launch(model, *arguments, **options) as server:
        server.wait_until_ready()
        yield server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _end_group(process):
    """Politely first, so that vLLM removes its files in /dev/shm."""
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
