"""The few of `vllm serve`'s arguments that the checks need. vLLM's own parser takes seconds to import."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from vllm_overlay.errors import OverlayError
from vllm_overlay.preflight.config_file import spliced
from vllm_overlay.preflight.flags import Given, name_of, sort_words

_MAY_BE_ZERO = ("data_parallel_size_local", "data_parallel_rank", "ubatch_size", "node_rank")
_MAX_RANKS = 1 << 16


@dataclass(frozen=True)
class ServeArguments:
    """The flags that the checks read. Each field is the flag of the same name."""

    model: str | None = None
    revision: str | None = None
    hf_config_path: str | None = None
    hf_overrides: str | None = None
    hf_token: str | None = field(default=None, repr=False)
    config_format: str | None = None
    model_impl: str | None = None
    runner: str | None = None
    convert: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    allow_deprecated_quantization: bool = False
    kv_cache_dtype: str | None = None
    attention_backend: str | None = None
    cpu_offload_gb: float = 0
    offload_group_size: str | None = None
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
    data_parallel_hybrid_lb: bool = False
    data_parallel_multi_port_external_lb: bool = False
    data_parallel_start_rank: str | None = None
    data_parallel_address: str | None = None
    api_server_count: str | None = None
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    headless: bool = False
    distributed_executor_backend: str | None = None
    worker_cls: str | None = None
    device_ids: str | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: str | None = None
    enable_extensible_kv_cache: bool | None = None
    enable_expert_parallel: bool = False
    mm_encoder_tp_mode: str | None = None
    language_model_only: bool = False
    mm_encoder_only: bool = False
    enable_dbo: bool = False
    ubatch_size: int = 0
    enable_elastic_ep: bool = False
    all2all_backend: str | None = None
    moe_backend: str | None = None
    monokernel: bool = False
    disable_custom_all_reduce: bool = False
    enable_sleep_mode: bool = False
    fail_on_environ_validation: bool = False
    log_level: str | None = None
    logging_config: str | None = None
    config: str | None = None
    """Only where it is spelt --config=FILE, which vLLM takes and does not read."""
    unrecognised: tuple[str, ...] = ()
    """No flag: the words that vLLM would refuse, without an unknown flag's values."""
    enable_lora: bool = False
    enable_batch_sharded_sampling: bool = False
    spec_method: str | None = None
    spec_model: str | None = None
    spec_tokens: int | None = None
    enable_eplb: bool = False
    eplb_config: str | None = None
    """JSON, as are those below."""
    attention_config: str | None = None
    quantization_config: str | None = None
    kernel_config: str | None = None
    additional_config: str | None = None
    speculative_config: str | None = None
    engram_config: str | None = None
    kv_transfer_config: str | None = None
    ec_transfer_config: str | None = None
    weight_transfer_config: str | None = None

    @property
    def ranks(self) -> int:
        """The ranks of one data-parallel replica."""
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
    def one_host(self) -> bool:
        """Whether every rank is sure to run on this host."""
        return self.nnodes == 1 and not self.placed_elsewhere

    @property
    def local_ranks(self) -> int:
        if self.data_parallel_size_local == 0:
            return 0
        if self.nnodes > 1:
            return max(1, self.world // self.nnodes)
        one_replica = self.data_parallel_external_lb or self.data_parallel_rank is not None
        return self.ranks * (self.data_parallel_size_local or (1 if one_replica else self.data_parallel_size))

    def flags_to_use_only(self, gpus: int) -> str:
        """The changes of size that leave each host with no more ranks than this."""
        return " ".join(f"{flag} {size}" for flag, size in self.sizes_to_use_only(gpus).items())

    def sizes_to_use_only(self, gpus: int) -> dict[str, str]:
        """The same, as flags with their values."""
        room, flags = gpus * self.nnodes, {}
        replicas = "data_parallel_size" + "_local" * bool(self.data_parallel_size_local and self.nnodes == 1)
        names = ["tensor_parallel_size", "prefill_context_parallel_size", "pipeline_parallel_size"]
        for name in names + [replicas] * (self.nnodes > 1 or self.local_ranks > self.ranks):
            size = getattr(self, name)
            # Several hosts must share the ranks evenly.
            smaller = math.gcd(size, room) if self.nnodes > 1 else min(size, room)
            room //= smaller
            if smaller < size:
                flags[f"--{name.replace('_', '-')}"] = str(smaller)
        return flags


_TYPES = {each.name: str(each.type) for each in fields(ServeArguments)}


def read_flags(words: Sequence[str]) -> tuple[dict[str, Given], list[str]]:
    """The flags on the command line and in its --config file, and the words that vLLM would refuse."""
    return sort_words(spliced(words))


def parse_arguments(words: Sequence[str]) -> ServeArguments:
    """Parses what follows `vllm serve`. A value that vLLM would refuse raises OverlayError."""
    given, refused = read_flags(words)
    return ServeArguments(**_values(given), unrecognised=tuple(refused))


def with_flags(arguments: ServeArguments, words: Sequence[str], left_out: Iterable[str]) -> ServeArguments:
    """The arguments with more flags after them, and without those that are left out."""
    defaults = {name: getattr(ServeArguments, name) for name in map(name_of, left_out) if name in _TYPES}
    return replace(arguments, **defaults | _values(sort_words(words)[0]))


def _values(given: dict[str, Given]) -> dict[str, Any]:
    return {
        name: getattr(ServeArguments, name) if value is None else _convert(name, flag, value)
        for name, (flag, value) in given.items()
        if name in _TYPES
    }


def _convert(name: str, flag: str, value: Any) -> Any:
    if "int" in _TYPES[name]:
        least = 0 if name in _MAY_BE_ZERO else 1
        if not least <= int(value) <= _MAX_RANKS:
            raise OverlayError(f"{flag} is {value[:40]!r}. Give a whole number from {least} to {_MAX_RANKS}.")
        return int(value)
    if name == "gpu_memory_utilization" and not 0 < float(value) <= 1:
        raise OverlayError(f"{flag} is {value[:40]!r}. Give a fraction above 0 and up to 1, such as 0.9.")
    return float(value) if "float" in _TYPES[name] else value
