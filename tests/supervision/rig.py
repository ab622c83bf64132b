"""Starts servers to be killed, and sees with psutil what they hold and what they leave."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.server import Server, path_with_tests

START_SECONDS = 300
CLEAN_SECONDS = 30
TINY_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 100_000,
    "dtype": "bfloat16",
}
_ARGUMENTS = (
    *("--host", "127.0.0.1", "-tp", "2", "--load-format", "dummy", "--skip-tokenizer-init"),
    *("--enforce-eager", "--max-model-len", "8192", "--max-num-seqs", "4", "--max-num-batched-tokens", "256"),
    *("--kv-cache-memory-bytes", str(64 << 20), "--gpu-memory-utilization", "0.02"),
    *("--worker-extension-cls", "tests.supervision.faults.Faults"),
)


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds:.0f} s for {what}."
        time.sleep(0.1)
    return result


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Rig:
    """Without a zygote, or with `spawn`, a server is a plain `vllm serve`."""

    def __init__(self, folder, environment, arguments=(), zygote=None, hang_timeout=6):
        self.folder, self.environment, self.arguments = folder, environment, arguments
        self.zygote, self.hang_timeout = zygote, hang_timeout
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(TINY_QWEN3))

    @contextlib.contextmanager
    def launch(self, port, *arguments, env=None, spawn=False, impatient=False, pipe=None):
        """With `pipe`, the server logs to that path."""
        words = [str(self.folder / "model"), "--port", str(port), *_ARGUMENTS, *self.arguments, *arguments]
        added = {"VLLM_OVERLAY_HANG_TIMEOUT": str(self.hang_timeout if impatient else 300), **(env or {})}
        log_path = Path(tempfile.mkdtemp(dir=self.folder), "log")
        with log_path.open("ab") as log:
            if self.zygote and not spawn:
                process = self.zygote.start(words, added, log_path, pipe or log_path)
            else:
                process = subprocess.Popen(
                    [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *words],
                    env=self.environment | added,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        log_path.with_name("pid").write_text(f"{process.pid}\n")
        subject = Subject(Server(process, port, log_path))
        try:
            yield subject
        except Exception as error:
            error.add_note("\n".join(line[:300] for line in subject.server.log.splitlines()[-60:]))
            raise
        finally:
            subject.discard()

    @contextlib.contextmanager
    def serve(self, port, *arguments, **options):
        with self.launch(port, *arguments, **options) as subject:
            subject.server.wait_until_ready(START_SECONDS)
            assert len(subject.server.greedy_tokens([1, 2, 3], 2)) == 2
            subject.look()
            yield subject


def environment_with(added):
    path = path_with_tests()
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    always = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    # Preflight would refuse the starts that are meant to fail late.
    ours = {"VLLM_SERVER_DEV_MODE": "1", "TORCH_COMPILE_DISABLE": "1", "VLLM_OVERLAY_PREFLIGHT": "off"}
    return inherited | always | ours | added


class Subject:
    def __init__(self, server):
        self.server = server
        self.front_end = psutil.Process(server.process.pid)
        self.processes = {self.front_end}
        self.files = set()
        self._pool = ThreadPoolExecutor()

    def look(self):
        """Notes the server's processes, and the files in /dev/shm that they map."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.processes.update(self.front_end.children(recursive=True))
        for process in self.processes:
            with contextlib.suppress(OSError):
                maps = Path(f"/proc/{process.pid}/maps").read_text()
                # CUDA's own segments may belong to an MPS server, which outlives its clients.
                self.files.update(re.findall(r"/dev/shm/(?!cuda\.shm)\S+$", maps, re.MULTILINE))

    def find_all(self, title):
        return [each for each in self.processes if is_alive(each) and title in " ".join(each.cmdline())]

    def find(self, title):
        (found,) = self.find_all(title)
        return found

    def call(self, method, *arguments):
        reply = self.server.post("/collective_rpc", {"method": method, "args": list(map(str, arguments))})
        assert reply.status == 200, reply.text

    def open_request(self, *, stream):
        """One that would run for minutes. The future gives its status and body."""
        body = {"prompt": [1, 2, 3], "max_tokens": 8000, "ignore_eos": True, "stream": stream}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=90)
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})

        def read():
            with contextlib.closing(connection):
                response = connection.getresponse()
                return response.status, response.read().decode()

        return self._pool.submit(read)

    def keep_busy(self):
        requests = [self.open_request(stream=stream) for stream in (False, True)]

        def running():
            return sum(float(line.split()[-1]) for line in self.metric("vllm:num_requests_running{"))

        wait_for(lambda: running() == 2, 60, "requests")
        return requests

    def metric(self, name):
        lines = self.server.get("/metrics").text.splitlines()
        return [line.removeprefix(name).strip() for line in lines if line.startswith(name)]

    def wait_until_unhealthy(self, seconds):
        wait_for(lambda: self.server.get("/health").status == 503, seconds, "/health to fail")

    def left(self):
        self.look()
        return [*filter(is_alive, self.processes), *filter(os.path.exists, self.files)]

    def wait_until_gone(self, since, seconds=CLEAN_SECONDS):
        """Returns the exit status and the last line of the log."""
        while left := self.left():
            assert time.monotonic() < since + seconds, f"Left after {seconds} s: {left}"
            time.sleep(0.25)
        wait_for(lambda: self.server.process.poll() is not None, 10, "the exit status")
        return self.server.process.poll(), self.server.log.splitlines()[-1]

    def discard(self):
        self.look()
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if "reaper" not in " ".join(process.cmdline()):
                    process.send_signal(signal.SIGKILL)
        psutil.wait_procs(list(filter(is_alive, self.processes)), timeout=10)
        self._pool.shutdown(wait=False)
