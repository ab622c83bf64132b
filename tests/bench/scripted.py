"""The benchmark's Servers, as scripted ones."""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from vllm_overlay.bench.server import running
from vllm_overlay.bench.trial import Case, trials_of


class ScriptedServers:
    model, dtype, timeout = None, "bfloat16", 60

    def __init__(self, faults):
        """Takes each side's fault, or "none"."""
        self.faults, self.started = faults, []
        self.trials = trials_of(Case("moe", 2, 100, (500, 2000), (1, 4), layers=4, experts=8), faults)

    def waves(self, together):
        return [self.trials] if together else [[trial] for trial in self.trials]

    @contextmanager
    def start(self, wave, folder, progress, keep_log):
        script = (sys.executable, Path(__file__).with_name("scripted_server.py"))
        with ExitStack() as stack:
            servers = {
                trial.name: stack.enter_context(
                    running(
                        (*script, self.faults[trial.side.name]), (), {}, False, partial(keep_log, trial.name)
                    )
                )
                for trial in wave
            }
            self.started += servers.values()
            yield servers

    def inspect(self, trial, server, folder):
        return ()
