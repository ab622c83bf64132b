"""A vLLM server on a free local port, which ends with everything that it started."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_overlay.errors import OverlayError
from vllm_overlay.patching.stock import stock_copy

VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
START_SECONDS = 600

_PORTS = range(20000, 29500)
"""Between the defaults of Ray and torch. Linux gives its ephemeral ports to the ranks of other servers."""
_claims: list[socket.socket] = []
_ALWAYS = {"VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": None}
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))

KeepLog = Callable[[str, str], object]
"""Takes a server's name and its log, once it has ended."""


class ServerFailed(OverlayError):
    exit_status = 1


class Refused(ServerFailed):
    """A sound server will not take this load, such as a prompt longer than its context."""


@dataclass(frozen=True)
class Reply:
    status: int
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    """The API server. Its pid is also the id of the process group of everything that it starts."""
    port: int
    log_path: Path
    timeout: float = 120
    """Seconds for the answer to a POST."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        """stdout and stderr of every process, so far."""
        return self.log_path.read_text(errors="replace")

    def get(self, path: str, timeout: float = 60) -> Reply:
        return self._request(path, None, timeout)

    def post(self, path: str, body: object, timeout: float | None = None) -> Reply:
        """Posts JSON. An HTTP error is a Reply too."""
        return self._request(path, json.dumps(body).encode(), timeout or self.timeout)

    def complete(self, prompts: object, tokens: int, **more: object) -> Any:
        """The choices for prompts of token ids, greedily unless `more` says otherwise."""
        reply = self.post("/v1/completions", _completion(prompts, tokens) | more)
        if reply.status != 200:
            raise _error(reply)
        return reply.json()["choices"]

    def stream(self, prompts: object, tokens: int, replica: int | None = None) -> Iterator[Any]:
        """The pieces of those choices as they arrive, with their `token_ids`."""
        body = _completion(prompts, tokens) | {"stream": True, "return_token_ids": True}
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        with self._open("/v1/completions", json.dumps(body).encode(), self.timeout, **headers) as response:
            if response.status != 200:
                raise _error(Reply(response.status, response.read().decode()))
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "choices" not in event:
                        raise ServerFailed(f"The server broke off its answer: {event}")
                    yield from event["choices"]

    def is_healthy(self) -> bool:
        try:
            return self.get("/health", timeout=5).status == 200
        except OSError:
            return False

    def end(self) -> None:
        """Ends its processes: politely first, so that vLLM removes its files in /dev/shm."""
        try:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _request(self, path: str, data: bytes | None, timeout: float) -> Reply:
        with self._open(path, data, timeout) as response:
            return Reply(response.status, response.read().decode())

    def _open(self, path: str, data: bytes | None, timeout: float, **headers: str) -> Any:
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json", **headers}
        )
        try:
            return _NO_PROXY.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            return error


def _error(reply: Reply) -> ServerFailed:
    kind = Refused if reply.status == 400 else ServerFailed
    try:
        message = reply.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = reply.text
    return kind(f"The server answered {reply.status}: {message}")


def _completion(prompts: object, tokens: int) -> dict[str, object]:
    return {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


@contextlib.contextmanager
def running(
    command: Sequence[object],
    arguments: Sequence[object],
    environ: Mapping[str, object],
    stock: bool,
    keep_log: Callable[[str], object],
) -> Iterator[Server]:
    """Starts a server, without waiting for it. None unsets a variable; `stock` takes an unpatched vLLM."""
    with tempfile.TemporaryDirectory(prefix="server-") as folder:
        variables = {**environ, **_ALWAYS}
        if stock:
            paths = [stock_copy(Path(folder, "stock")).root, variables.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        port, log_path = free_port(), Path(folder, "log")
        with log_path.open("ab") as log:
            process = subprocess.Popen(
                [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port, *arguments)],
                env={name: str(value) for name, value in variables.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        server = Server(process, port, log_path)
        try:
            yield server
        finally:
            server.end()
            keep_log(server.log)


def free_port() -> int:
    """A port that stays free while a server imports its modules. No other caller gets it while we live."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as probe, socket.socket(socket.AF_UNIX) as claim:
            probe.bind(("127.0.0.1", port))
            claim.bind(f"\0vllm-overlay-port-{port}")
            _claims.append(claim.dup())
            return port
    raise ServerFailed(
        f"Found no free port from {_PORTS[0]} to {_PORTS[-1]}. End the programs that hold them."
    )
