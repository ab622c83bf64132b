"""Puts the flags of a --config file, and the model, where vLLM's parser puts them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_overlay.errors import OverlayError
from vllm_overlay.preflight.flags import sort_words, spellings

_MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000
"""YAML's aliases let a small file stand for any number."""
_MODEL_FIRST = "vLLM wants the model first: vllm serve MODEL --flag VALUE."


def spliced(words: Sequence[str]) -> list[str]:
    """The model, then the file's flags, then the command's own, which therefore win.

    Unlike vLLM, it lets a command leave out the model altogether.
    """
    words = _model_first(list(words))
    start = int(bool(words) and not words[0].startswith("-"))
    if not start and not any(word.partition("=")[0] == "--config" for word in words):
        names = any(word.partition("=")[0].replace("_", "-") == "--served-model-name" for word in words)
        given = sort_words(words)[0] if names else {}
        if "model" in given or ("served_model_name" in given and len(given["served_model_name"].value) > 1):
            raise OverlayError(f"with --served-model-name, {_MODEL_FIRST}")
    if "--config" not in words:
        return words
    at = words.index("--config")
    if words.count("--config") > 1 or at + 1 == len(words):
        raise OverlayError("--config needs a value, and can be given only once.")
    in_file, rest = _file_words(words[at + 1]), words[start:at] + words[at + 2 :]
    if not start and "--model" not in in_file and "model" in sort_words(rest)[0]:
        raise OverlayError(f"with --config, {_MODEL_FIRST}")
    return words[:start] + in_file + rest


def _model_first(words: list[str]) -> list[str]:
    for at, word in enumerate(words):
        if word.startswith("--model="):
            return [word.removeprefix("--model="), *words[:at], *words[at + 1 :]]
        if word == "--model" and words[at + 1 :]:
            return [words[at + 1], *words[:at], *words[at + 2 :]]
    return words


def _file_words(path: str) -> list[str]:
    words = []
    for key, value in _read(path).items():
        flag = f"--{key}"
        if value is True:
            words.append(flag)
        elif value is False:
            # vLLM drops a false key that has underscores. Off is this one's default, but not on the CPU.
            words += spellings() & {f"--no-{key}".replace("enforce_eager", "enforce-eager")}
        elif isinstance(value, list):
            words += [flag, *map(str, value)] if value else []
        elif isinstance(value, dict):
            words += [flag, json.dumps(value)]
        else:
            if value is None:
                _check_blank(path, key)
            words += [flag, str(value)]
    return words


def _check_blank(path: str, key: str) -> None:
    """Refuses a key with no value, unless its flag takes the word None, which vLLM passes on for it."""
    try:
        sort_words([f"--{key}", "None"])
    except OverlayError:
        raise OverlayError(f"in {path}, `{key[:100]}` has no value. Give one, or delete the line.") from None


def _read(path: str) -> dict[str, Any]:
    import yaml

    if path.rpartition(".")[2] not in ("yaml", "yml"):
        raise OverlayError(f"cannot read --config {path}: vLLM wants a name that ends in .yaml or .yml.")
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        config = yaml.safe_load(data.decode()) if len(data) <= _MAX_BYTES else None
        _check_values(config)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())
        raise OverlayError(f"cannot read --config {path}: {reason}. Give a YAML file of flags.") from None
    if not isinstance(config, dict) or not all(isinstance(key, str) for key in config):
        raise OverlayError(f"--config {path} should be at most 1 MiB of YAML, such as `port: 8000`.")
    try:
        json.dumps([value for value in config.values() if isinstance(value, dict)])
    except (TypeError, ValueError, RecursionError) as error:
        raise OverlayError(f"--config {path} nests a value that JSON lacks: {error}. Quote it.") from None
    return config


def _check_values(config: object) -> None:
    waiting = [config]
    for _ in range(_MAX_VALUES):
        if not waiting:
            return
        if isinstance(value := waiting.pop(), dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        if len(waiting) > _MAX_VALUES:
            break
    raise ValueError(f"it has over {_MAX_VALUES:,} values")
