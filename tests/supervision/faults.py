"""A vLLM worker extension that makes a rank misbehave. Tests call it through /collective_rpc."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vllm_overlay.errors import CommunicationTimeout
from vllm_overlay.supervision import status_table

# Imported by every rank as it starts.
if multiprocessing.current_process().name == "VllmWorker-1":
    if os.environ.get("RANK_1_AT_START") == "raises":
        raise RuntimeError("the second GPU has fallen off the bus")
    if os.environ.get("RANK_1_AT_START") == "dawdles":
        print("Rank 1 dawdles", flush=True)
        time.sleep(600)


def deadlock():
    time.sleep(600)


def _stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def _raise():
    raise RuntimeError("an uncorrectable\nmemory error")


def _give_up_on_rank_0():
    raise CommunicationTimeout(0, "Rank 0 did not answer an all-reduce.")


def _compile_in_process():
    """The real compiler's front half, with a back end that is slow on any machine."""
    import torch._dynamo

    def backend(graph, _):
        deadline = time.monotonic() + _too_long()
        while time.monotonic() < deadline:
            pass
        return graph

    with torch._dynamo.config.patch(disable=False):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def _compile_in_child():
    program = f"import time; end = time.time() + {_too_long()}\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-S", "-c", program], check=True)


def hold_the_gil(seconds):
    """Computes in one native call, as a profiler does while it builds its trace."""
    end = time.monotonic() + seconds
    any(map(end.__lt__, iter(time.monotonic, None)))


def read_a_slow_file(seconds):
    """It uses no CPU, and nor does the shell that answers."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "adapter_config.json")
        os.mkfifo(path)
        with subprocess.Popen(["sh", "-c", 'sleep "$0"; echo >"$1"', str(seconds), path]):
            path.read_text()


def synchronize():
    while True:
        pass


def _too_long():
    return float(os.environ["VLLM_OVERLAY_HANG_TIMEOUT"]) * 1.5


FAULTS = {
    "deadlock": deadlock,
    "stop": _stop,
    "raise": _raise,
    "give up on rank 0": _give_up_on_rank_0,
    "compile": _compile_in_process,
    "run a compiler": _compile_in_child,
    "hold the GIL": lambda: hold_the_gil(_too_long()),
    "read a slow file": lambda: read_a_slow_file(_too_long()),
    "synchronize": synchronize,
}


class Faults:
    def fault_in_next_step(self, fault, rank):
        """Between two layers, so that the other rank goes on into a collective."""
        if self.rank == int(rank):
            model = self.get_model().model
            _once(model.layers[model.start_layer + 1], FAULTS[fault])

    def process_id(self):
        return os.getpid()

    def hold_open(self, path, rank):
        if self.rank == int(rank):
            os.open(path, os.O_CREAT | os.O_RDWR)

    def flood_the_log(self):
        """Fills a pipe to the last byte."""
        if self.rank == 0:
            log = os.open("/proc/self/fd/2", os.O_WRONLY | os.O_NONBLOCK)
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(log, b"\n")

    def slow_next_step(self):
        layers = self.get_model().model.layers
        for layer in layers:
            _once(layer, lambda: time.sleep(_too_long() / len(layers)))

    def long_call(self):
        time.sleep(_too_long())

    def fail_a_request_alone(self, rank=1):
        if self.rank == int(rank):
            status_table.current().count_failed_alone()


def _once(module, action):
    def hook(*_):
        handle.remove()
        action()

    handle = module.register_forward_pre_hook(hook)
