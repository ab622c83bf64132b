"""A real vLLM server on the CPU back end.

    with serve(model, "-tp", "2", env={"NAME": "value"}) as server:
        tokens = server.greedy_tokens([1, 2, 3], 8)

`serve` waits until it answers and `launch` does not. Both end every process that it started.
"""

import contextlib
import os
import re
import sys
import time

from tests.support.packaging import CHECKOUT
from vllm_overlay.bench import server as plain
from vllm_overlay.bench.server import START_SECONDS, VLLM, free_port

__all__ = ["VLLM", "free_port"]

OVERLAY = (sys.executable, "-m", "vllm_overlay", "serve")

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


def path_with_tests():
    """A PYTHONPATH by which a server finds the tests' workers and extensions."""
    return os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))


class Server(plain.Server):
    def greedy_tokens(self, prompt, count):
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        reply = self.post("/v1/completions", body | {"return_token_ids": True})
        assert reply.status == 200, reply.text
        return reply.json()["choices"][0]["token_ids"]

    def wait_until_ready(self, timeout=START_SECONDS):
        self._wait("be ready", self.is_healthy, timeout)

    @property
    def _tail(self):
        """pytest shows a shared fixture's output only with the first test that uses it."""
        return "\n".join([" Its log ends:", *self.log.splitlines()[-120:]])

    def _wait(self, what, condition, timeout):
        deadline = time.monotonic() + timeout
        while True:
            status = self.process.poll()
            if result := condition():
                return result
            if status is not None:
                raise plain.ServerFailed(f"The server exited with {status}, and did not {what}.{self._tail}")
            if time.monotonic() > deadline:
                raise plain.ServerFailed(f"The server did not {what} within {timeout} s.{self._tail}")
            time.sleep(0.25)

    def wait_for_log(self, pattern, timeout=START_SECONDS):
        """Returns the first match of this regular expression."""
        return self._wait(f"log {pattern!r}", lambda: re.search(pattern, self.log), timeout)


@contextlib.contextmanager
def launch(model, *arguments, env=None, command=VLLM, stock=False, small=True):
    """Starts `command MODEL ARGUMENTS` on a free port, and prints its log at the end.

    env: variables to add; None as a value unsets one.
    stock: run on an unpatched copy of vLLM.
    small: add SMALL_ARGUMENTS and CPU_ENVIRONMENT. Nothing compiles without --no-enforce-eager.
    """
    environment = os.environ | (CPU_ENVIRONMENT if small else {})
    if small and "--no-enforce-eager" not in arguments:
        environment["TORCHDYNAMO_DISABLE"] = "1"  # Or some layers compile during the first request.
    words = (*(SMALL_ARGUMENTS if small else ()), *arguments)
    with plain.running((*command, model), words, environment | (env or {}), stock, print) as server:
        yield Server(**vars(server))


@contextlib.contextmanager
def serve(model, *arguments, **options):
    """`launch`, and wait until the server answers."""
    with launch(model, *arguments, **options) as server:
        server.wait_until_ready()
        yield server
