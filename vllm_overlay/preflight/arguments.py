"""The few of `vllm serve`'s arguments that the checks need. vLLM's own parser takes seconds to import."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from vllm_overlay.errors import OverlayError

_ALIASES = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dpn": "data_parallel_rank",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "--device-memory-utilization": "gpu_memory_utilization",
}
_MAY_BE_ZERO = ("data_parallel_size_local", "data_parallel_rank")
_MAX_RANKS = 1 << 16
_MAX_CONFIG_BYTES = 1 << 20


@dataclass(frozen=True)
class ServeArguments:
    """Each field is the flag of the same name."""

    model: str | None = None
    revision: str | None = None
    hf_config_path: str | None = None
    hf_overrides: str | None = None
    dtype: str | None = None
    load_format: str | None = None
    max_model_len: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    prefill_context_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    data_parallel_size: int = 1
    data_parallel_size_local: int | None = None
    data_parallel_rank: int | None = None
    data_parallel_backend: str | None = None
    data_parallel_external_lb: bool = False
    nnodes: int = 1
    distributed_executor_backend: str | None = None
    worker_cls: str | None = None
    device_ids: str | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: str | None = None
    enable_extensible_kv_cache: bool | None = None
    enable_expert_parallel: bool = False
    mm_encoder_tp_mode: str | None = None
    language_model_only: bool = False
    enable_dbo: bool = False
    disable_custom_all_reduce: bool = False
    enforce_eager: bool = False
    trust_remote_code: bool = False
    fail_on_environ_validation: bool = False
    log_level: str | None = None
    logging_config: str | None = None
    config: str | None = None

    @property
    def ranks(self) -> int:
        """Of one data-parallel replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.prefill_context_parallel_size

    @property
    def world(self) -> int:
        """The ranks of every replica, on every host."""
        return self.ranks * self.data_parallel_size

    @property
    def placed_elsewhere(self) -> bool:
        """Whether Ray or a launcher gives the ranks their GPUs, on hosts that cannot be seen from here."""
        backend = self.distributed_executor_backend
        return backend not in (None, "mp", "uni") or self.data_parallel_backend == "ray"

    @property
    def local_ranks(self) -> int:
        if self.data_parallel_size_local == 0:
            return 0
        if self.nnodes > 1:
            return max(1, self.world // self.nnodes)
        one_replica = self.data_parallel_external_lb or self.data_parallel_rank is not None
        return self.ranks * (self.data_parallel_size_local or (1 if one_replica else self.data_parallel_size))


_TYPES = {field.name: str(field.type) for field in fields(ServeArguments)}


def parse_arguments(words: Sequence[str]) -> ServeArguments:
    """Takes what follows `vllm serve`, and passes over the flags that it does not know."""
    values = _scan(words)
    if "config" in values:
        values = _scan(_config_words(values["config"])) | values
    return ServeArguments(**values)


def _scan(words: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    remaining = list(reversed(words))
    after_unknown_flag = False
    while remaining:
        word = remaining.pop()
        if not word.startswith("-"):
            if not after_unknown_flag:
                values.setdefault("model", word)
            continue
        flag, equals, value = word.partition("=")
        name, on = resolve_flag(flag)
        after_unknown_flag = name is None and not equals
        if name is None:
            continue
        if "bool" in _TYPES[name]:
            values[name] = on
            continue
        if not equals:
            if not remaining or remaining[-1].startswith("--"):
                raise OverlayError(f"{flag} needs a value.")
            value = remaining.pop()
        # --hf-overrides.key VALUE is one piece of a whole that is not put together here.
        values[name] = "" if "." in flag else _convert(name, flag, value)
    return values


def resolve_flag(flag: str) -> tuple[str | None, bool]:
    """The field that a flag sets, and whether a switch goes on. Like vLLM, it takes abbreviations."""
    if flag in _ALIASES or not flag.startswith("--"):
        return _ALIASES.get(flag), True
    name = flag[2:].partition(".")[0].replace("-", "_")
    on = not name.startswith("no_")
    name = name.removeprefix("no_")
    for one, other in (("enable_", "disable_"), ("disable_", "enable_")):
        if name.startswith(one) and (opposite := other + name.removeprefix(one)) in _TYPES:
            return opposite, not on
    matches = [name] if name in _TYPES else [known for known in _TYPES if known.startswith(name)]
    if len(matches) != 1 or (not on and "bool" not in _TYPES[matches[0]]):
        return None, True
    return matches[0], on


def _convert(name: str, flag: str, value: str) -> Any:
    if "int" in _TYPES[name]:
        least = 0 if name in _MAY_BE_ZERO else 1
        if not re.fullmatch(r"\s*\+?[0-9]{1,9}\s*", value) or not least <= int(value) <= _MAX_RANKS:
            raise OverlayError(f"{flag} is {value[:40]!r}. Give a whole number from {least} to {_MAX_RANKS}.")
        return int(value)
    if "float" in _TYPES[name]:
        try:
            share = float(value)
        except ValueError:
            share = math.nan
        if not 0 < share <= 1:
            raise OverlayError(f"{flag} is {value[:40]!r}. Give a fraction above 0 and up to 1, such as 0.9.")
        return share
    return value


def _config_words(path: str) -> list[str]:
    import yaml

    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        config = yaml.safe_load(data) if len(data) <= _MAX_CONFIG_BYTES else None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())
        raise OverlayError(f"cannot read --config {path}: {reason}. Give a YAML file of flags.") from None
    if not isinstance(config, dict):
        raise OverlayError(f"--config {path} should be at most 1 MiB of YAML, such as `port: 8000`.")
    words = []
    for key, value in config.items():
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{key}")
        elif resolve_flag(f"--{key}")[0] and value is not None and not isinstance(value, list):
            words.append(f"--{key}={json.dumps(value, default=str) if isinstance(value, dict) else value}")
    return words
