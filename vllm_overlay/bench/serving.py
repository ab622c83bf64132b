"""Times `vllm serve` beside stock vLLM. A server that fails costs only its own figures."""

import http.client
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from vllm_overlay.bench import sides, speed
from vllm_overlay.bench.server import KeepLog, Refused, Server, ServerFailed
from vllm_overlay.bench.trial import Trial
from vllm_overlay.errors import OverlayError
from vllm_overlay.patching import engine
from vllm_overlay.patching.diff import load_patches
from vllm_overlay.patching.installation import Installation

_ERROR_LINE = re.compile(
    r"\b(?:[\w.]*(?:Error|Exception)(?::.*|$)|(?:Value error,|Assertion failed,|error:|Worker proc) .*)"
)
_DBO_REFUSED = re.compile(r"Error\b.*?(dual batch overlap with(?: \w+)+)", re.IGNORECASE)
_PLAN = re.compile(r"vllm-overlay plan for (?:\d+ ranks: )?((?:the (\w+) group)?.*)")
_LOG_LINES, _LINE_LENGTH = 8, 400
_SPIN_SECONDS = 1
"""vLLM's workers spin so long after a step. Another server's would take cores from the one that is timed."""


class Servers(Protocol):
    """A kind of server: the workloads', or the user's own."""

    trials: list[Trial]
    model: str | None
    """The user's own."""
    dtype: str
    timeout: float
    """The seconds that a server may take to start, or to answer."""

    def waves(self, together: bool) -> list[list[Trial]]:
        """The trials whose servers run at the same time."""

    def start(
        self, wave: Sequence[Trial], folder: Path, progress: Callable[[str], None], keep_log: KeepLog
    ) -> AbstractContextManager[dict[str, Server]]:
        """Yields a server for each trial's name, which may still be loading."""

    def inspect(self, trial: Trial, server: Server, folder: Path) -> Iterator[tuple[str, Any]]:
        """Yields more facts about a server that has been timed, and may slow it."""


@dataclass(frozen=True)
class Benchmark:
    servers: Servers
    progress: Callable[[str], None]
    logs: Path | None = None
    """A folder for every server's log."""

    def run(self, together: bool) -> None:
        """Fills in the trials as it goes, so that they hold what was measured if it is stopped."""
        waves, failed = self.servers.waves(together), [each for each in self.servers.trials if each.failure]
        if not waves:
            advice = f"{failed[0].name}: {failed[0].failure}" if failed else "Ask for other --sides."
            raise OverlayError(f"there is no server to time. {advice}")
        installation = Installation.find()
        if engine.apply(installation, load_patches()):
            self.progress(f"patched vLLM in {installation.package}")
        for trial in failed:
            self.progress(f"{trial.name} is left out. {trial.failure}")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for number, wave in enumerate(waves, 1):
                self.progress(f"wave {number} of {len(waves)}: {', '.join(trial.name for trial in wave)}")
                self._run_wave(wave, Path(folder))

    def _run_wave(self, wave: Sequence[Trial], folder: Path) -> None:
        # The servers end first, which ends any thread that still waits for one.
        with (
            ThreadPoolExecutor(len(wave)) as pool,
            self.servers.start(wave, folder, self.progress, self._keep_log) as started,
        ):
            timeout = self.servers.timeout
            pairs = [(trial, replace(started[trial.name], timeout=timeout)) for trial in wave]
            warm_ups = [pool.submit(self._warm_up, trial, server) for trial, server in pairs]
            wait(warm_ups, timeout)
            for (trial, server), warm_up in zip(pairs, warm_ups, strict=True):
                with self._failing_alone(trial, server):
                    if not warm_up.done():
                        raise ServerFailed(f"It was not ready within {timeout:g} s. See --timeout.")
                    warm_up.result()
            for trial, server in pairs:
                if not trial.failure and not trial.finished:
                    with self._failing_alone(trial, server):
                        self._time(trial, server, folder)

    def _keep_log(self, name: str, log: str) -> None:
        if self.logs:
            (self.logs / f"{name}.log").write_text(log, encoding="utf-8")

    def _warm_up(self, trial: Trial, server: Server) -> None:
        while not server.is_healthy():
            if (status := server.process.poll()) is not None:
                raise ServerFailed(f"It exited with status {status} as it started.")
            time.sleep(0.25)
        self.progress(f"{trial.name} is up")
        speed.warm_up(server, trial.case, trial.requests)
        self.progress(f"{trial.name} is warm")

    def _time(self, trial: Trial, server: Server, folder: Path) -> None:
        time.sleep(_SPIN_SECONDS)
        if trial.side == sides.OVERLAY:
            trial.facts["plan"] = plans_in(server.log)
        for length in trial.case.prompts:
            with self._unless_refused(trial, f"A prompt of {length} tokens"):
                trial.first_token[length] = speed.first_token_seconds(server, trial.case, length)
                self.progress(f"{trial.name}: first token of {length} in {trial.first_token[length]} s")
        for requests in trial.requests:
            with self._unless_refused(trial, f"Decoding {requests} requests"):
                trial.decode[requests] = speed.tokens_a_second(server, trial.case, requests)
                self.progress(f"{trial.name}: {requests} at once, {trial.decode[requests]} tokens/s")
        trial.facts.update(self.servers.inspect(trial, server, folder))
        trial.finished = True

    @contextmanager
    def _unless_refused(self, trial: Trial, what: str) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            trial.left_out.append(f"{what}. {error}")
            self.progress(f"{trial.name} leaves out: {trial.left_out[-1]}")

    @contextmanager
    def _failing_alone(self, trial: Trial, server: Server) -> Iterator[None]:
        """Records a failure with the log's errors, and ends the server, which might slow the others."""
        try:
            yield
        except (OSError, http.client.HTTPException, ServerFailed) as error:
            log = server.log
            server.end()
            if trial.side == sides.DBO and (refusal := _DBO_REFUSED.search(log)):
                trial.left_out.append(f"vLLM refuses {refusal[1]}.")
                trial.finished = True
                return
            what = str(error) if isinstance(error, ServerFailed) else f"It stopped answering ({error})."
            trial.failure = "\n  ".join([f"{what} From its log:", *_telling_lines(log)])
            self.progress(f"{trial.name} failed. {trial.failure}")


def plans_in(log: str) -> str | None:
    """A line for each kind of group, with its first plan. The tensor-parallel one is not named."""
    first: dict[str, str] = {}
    for plan, kind in _PLAN.findall(log):
        first.setdefault(kind, plan)
    return "\n".join(first.values()) or None


def _telling_lines(log: str) -> list[str]:
    """The last few errors, once each though every rank repeats them, and the log's end."""
    lines = [line for line in log.strip().splitlines() if "WARNING" not in line]
    errors = list(dict.fromkeys(error for line in lines for error in _ERROR_LINE.findall(line)))
    end = [line for line in lines[-2 if errors else -_LOG_LINES :] if not _ERROR_LINE.search(line)]
    return [line[:_LINE_LENGTH] for line in (*errors[-_LOG_LINES:], *end)]
