"""Starts a user's own `vllm serve` command for each side, one at a time, on the GPUs as they are."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vllm_overlay.bench import sides
from vllm_overlay.bench.server import KeepLog, Server, running
from vllm_overlay.bench.trial import REQUESTS, Case, Selection, Trial, trials_of
from vllm_overlay.errors import OverlayError
from vllm_overlay.preflight.arguments import ServeArguments, parse_arguments, read_flags
from vllm_overlay.preflight.model.files import Source, Unreachable, read_files
from vllm_overlay.sharding.layout import speculative_config

_OUT_OF_REACH = ("api_key", "headless", "ssl_certfile", "ssl_keyfile", "uds", "grpc")
"""With these, a plain HTTP client on a local port gets no answer."""
_SMALL_VOCABULARY = 4096


class OwnServers:
    """`command` is the whole command line, and `arguments` what `checked_arguments` made of it."""

    timeout: float = 1800

    def __init__(
        self,
        selection: Selection,
        arguments: ServeArguments,
        command: Sequence[str],
        environ: Mapping[str, str],
    ) -> None:
        self._command, self._environ = command, environ
        config, drafts = _text_config(arguments), speculative_config(vars(arguments))
        self.model, self.dtype = arguments.model, arguments.dtype or "auto"
        case = Case(
            "model",
            arguments.world,
            _number(config, "vocab_size") or _SMALL_VOCABULARY,
            tuple(selection.prompts),
            tuple(REQUESTS if selection.requests is None else selection.requests),
            replicas=arguments.data_parallel_size,
            layers=_number(config, "num_hidden_layers"),
            draft_tokens=_number(drafts, "num_speculative_tokens") or 0,
        )
        self.trials = trials_of(case, selection.sides)
        for trial in self.trials:
            if trial.side == sides.DBO and not _is_plain_tensor_parallel(arguments):
                trial.left_out.append("vLLM overlaps all-reduces only under tensor parallelism alone.")
                trial.finished = True
            if trial.side == sides.LIMIT and drafts and drafts.get("rejection_sample_method") != "synthetic":
                trial.left_out.append("Decoding, as wrong sums would change how many drafts are accepted.")
                trial.side, trial.finished = replace(trial.side, decodes=False), not case.prompts

    def waves(self, together: bool) -> list[list[Trial]]:
        """Each server takes all the memory that the user's flags give it."""
        return [[trial] for trial in self.trials if not trial.finished]

    @contextmanager
    def start(
        self, wave: Sequence[Trial], folder: Path, progress: Callable[[str], None], keep_log: KeepLog
    ) -> Iterator[dict[str, Server]]:
        [trial] = wave
        environ = {**self._environ, **trial.side.variables, "VLLM_API_KEY": None}
        if trial.side.name == sides.LIMIT.name:
            # Its graphs lack stock's fused all-reduces, and would be cached under stock's key.
            environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
        keep = partial(keep_log, trial.name)
        with running(self._command, trial.side.flags, environ, trial.side.stock, keep) as server:
            yield {trial.name: server}

    def inspect(self, trial: Trial, server: Server, folder: Path) -> Iterator[tuple[str, Any]]:
        """Yields nothing. A profile or NCCL's log would need a server other than the user's."""
        return iter(())


def checked_arguments(words: Sequence[str]) -> ServeArguments:
    """Refuses at once a command with which every side would fail, or the sides would not differ."""
    arguments = parse_arguments(words)
    if arguments.unrecognised:
        raise OverlayError(
            f"neither this command nor vLLM takes {' '.join(arguments.unrecognised)}. "
            "See `vllm-overlay bench --help` and `vllm serve --help=all`."
        )
    if not arguments.model:
        raise OverlayError("vLLM's flags need a model, as in `vllm-overlay bench --serve MODEL -tp 2`.")
    if arguments.model.startswith(("/", ".", "~")) and not Path(arguments.model).exists():
        raise OverlayError(
            f"{arguments.model} does not exist. Give a model's folder, or its name on the hub."
        )
    for name, given in read_flags(words)[0].items():
        if name in _OUT_OF_REACH and given.value:
            raise OverlayError(f"the benchmark cannot reach a server that has {given.flag}. Leave it out.")
    if arguments.world < 2:
        raise OverlayError("one rank has no collectives to compare. Add -tp 2 or more.")
    if not arguments.one_host or arguments.local_ranks != arguments.world:
        raise OverlayError("the benchmark starts ranks on this host only. Leave out the flags for others.")
    on_cpu = os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu"
    if not on_cpu and (gpus := torch.cuda.device_count()) < arguments.world:
        raise OverlayError(
            f"these flags need {arguments.world} GPUs, and CUDA finds {gpus}. "
            "`vllm-overlay doctor` may say why."
        )
    return arguments


def _is_plain_tensor_parallel(arguments: ServeArguments) -> bool:
    return arguments.world == arguments.tensor_parallel_size and not arguments.enable_expert_parallel


def _text_config(arguments: ServeArguments) -> dict[str, Any]:
    source = Source(arguments.hf_config_path or str(arguments.model), arguments.revision, seconds=10)
    try:
        config = read_files(source).config
    except Unreachable:  # vLLM has more ways to a model, and says why if it finds none.
        return {}
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def _number(values: dict[str, Any], name: str) -> int | None:
    return value if isinstance(value := values.get(name), int) and value > 0 else None
