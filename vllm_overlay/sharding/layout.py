"""What decides how a model is cut, beside its own config."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_LOAD_FORMATS = ("auto", "hf", "safetensors", "dummy")
_DRAFT_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_DRAFTS_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")
_OWN_DRAFT_LAYER = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp")
_SWITCHES = (
    "enable_lora",
    "weight_transfer_config",
    "kv_transfer_config",
    "enable_eplb",
    "enable_elastic_ep",
    "enable_batch_sharded_sampling",
    "quantization_config",
)
_QUANTISED_ON_DISK = (
    *("awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq"),
    *("inc", "auto-round", "compressed-tensors", "fp8"),
)


@dataclass(frozen=True)
class Layout:
    tensor_parallel: int
    stages: int = 1
    replicas: int = 1
    expert_parallel: bool = False
    whole_tower: bool = False
    """Each rank holds the whole vision tower already."""
    own_drafts: bool = False
    """The checkpoint's own draft layer runs."""
    capability: tuple[int, int] | None = None
    """The GPUs' compute capability. Where it is unknown, stock vLLM is taken to start if it does on any."""
    moe_backend: str = "auto"
    model_impl: str = "auto"
    quantization: str | None = None
    obstacles: tuple[str, ...] = ()
    """The flags with which no model can be padded."""

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], capability: tuple[int, int] | None = None) -> "Layout":
        """Reads `vllm serve`'s flags, named as in `vars(args)`. Any may be absent, and JSON may be text."""
        backend = flags.get("moe_backend")
        if backend in (None, "auto"):
            backend = _fields(flags.get("kernel_config")).get("moe_backend")
        return cls(
            tensor_parallel=flags.get("tensor_parallel_size") or 1,
            stages=flags.get("pipeline_parallel_size") or 1,
            replicas=flags.get("data_parallel_size") or 1,
            expert_parallel=bool(flags.get("enable_expert_parallel")),
            whole_tower=flags.get("mm_encoder_tp_mode") == "data",
            own_drafts=_drafts(flags) == "own",
            capability=capability,
            moe_backend=str(backend or "auto"),
            model_impl=flags.get("model_impl") or "auto",
            quantization=flags.get("quantization"),
            obstacles=tuple(_obstacles(flags)),
        )


def _obstacles(flags: Mapping[str, Any]) -> Iterator[str]:
    """The flags that would load weights round the padding, or that count on the true shapes."""
    for name in _SWITCHES:
        if flags.get(name):
            yield _flag(name)
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (flags.get(name) or 1) > 1:
            yield _flag(name)
    choices = {
        "load_format": _LOAD_FORMATS,
        "quantization": _QUANTISED_ON_DISK,
        "runner": ("auto", "generate"),
        "convert": ("auto", "none"),
    }
    for name, allowed in choices.items():
        if flags.get(name) and flags[name] not in allowed:
            yield f"{_flag(name)} {flags[name]}"
    if _drafts(flags) == "other":
        yield "a draft model that is not the checkpoint's own, as it is"


def speculative_config(flags: Mapping[str, Any]) -> dict[str, Any]:
    """--speculative-config, with the flags that vLLM adds to it."""
    given = _fields(flags.get("speculative_config"))
    added = {key: flags[name] for name, key in _DRAFT_FLAGS.items() if flags.get(name)}
    return {str(key).replace("-", "_"): each for key, each in given.items()} | added


def _drafts(flags: Mapping[str, Any]) -> str | None:
    """Whose weights draft tokens: "own", "other" or None."""
    given = speculative_config(flags)
    method, model = given.get("method"), given.get("model")
    if not (method or model) or (method or model) in _DRAFTS_WITHOUT_WEIGHTS:
        return None
    changes = ("draft_load_config", "quantization", "draft_lm_head_quantization", "draft_enable_eplb")
    same_checkpoint = model in (None, flags.get("model")) and not any(map(given.get, changes))
    ranks = flags.get("tensor_parallel_size")
    same_ranks = given.get("draft_tensor_parallel_size") in (None, ranks)
    return "own" if method in _OWN_DRAFT_LAYER and same_checkpoint and same_ranks else "other"


def _fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
