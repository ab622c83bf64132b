"""Whether the model's shapes divide among the ranks."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from vllm_overlay.preflight.finding import Finding, error_if
from vllm_overlay.preflight.model_config import Unreachable, read_config
from vllm_overlay.preflight.shapes import Shapes
from vllm_overlay.preflight.situation import Situation
from vllm_overlay.preflight.wording import assignment, listed

_PARTITION = "VLLM_PP_LAYER_PARTITION"


def shapes(s: Situation) -> Iterator[Finding]:
    arguments = s.arguments
    source = arguments.hf_config_path or arguments.model
    # With these, vLLM reads some other config than the hub's.
    redirected = s.environ.get("VLLM_MODEL_REDIRECT_PATH") or re.fullmatch(
        "1|true", s.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower()
    )
    if not source or redirected or (s.starting and arguments.ranks == 1):
        return
    try:
        config = read_config(source, arguments.revision)
    except Unreachable as why:
        yield Finding(
            "model-unreachable",
            "warning",
            f"The config.json of {source[:300]} cannot be read: {why}. Its shapes are unchecked.",
            "Check the name or the folder, and HF_TOKEN for a gated model.",
        )
        return
    if config is None or "speculators_config" in config:  # That is the draft's, and names the real model.
        return
    overrides = _overrides(arguments.hf_overrides)
    model = Shapes.of(config, overrides or {})
    yield from _tensor_split(s, model, sure=overrides is not None)
    yield from _pipeline_split(s, model, sure=overrides is not None)
    if model.context and arguments.max_model_len is None and not (s.starting or s.on_cpu):
        yield Finding(
            "context-unchecked",
            "info",
            f"Without --max-model-len, the KV cache must hold the model's whole {model.context:,} tokens.",
            f"See how many fit: vllm-overlay fit {shlex.quote(source)} -tp {arguments.tensor_parallel_size}",
        )


def _tensor_split(s: Situation, model: Shapes, sure: bool) -> Iterator[Finding]:
    arguments = s.arguments
    size, spread = arguments.tensor_parallel_size, arguments.enable_expert_parallel
    if not (misfits := model.misfits(size, spread)):
        return
    sizes = [other for other in range(1, min(max(size, 8), 256) + 1) if not model.misfits(other, spread)]
    if not model.misfits(size, expert_parallel=True):
        fix = "Keep each expert whole: --enable-expert-parallel"
    else:
        best = max(other for other in sizes if size % other == 0)
        fix = (
            f"Tensor-parallel sizes {listed(sizes)} work. To use as many GPUs: --tensor-parallel-size {best} "
            f"--pipeline-parallel-size {arguments.pipeline_parallel_size * size // best}"
        )
    certain = sure and any(misfit.certain for misfit in misfits)
    yield Finding(
        "model-does-not-split",
        error_if(certain),
        f"{size} ranks cannot evenly share the model's {listed(misfit.what for misfit in misfits)}."
        + ("" if certain else " vLLM may refuse it as it builds the model."),
        fix,
    )


def _pipeline_split(s: Situation, model: Shapes, sure: bool) -> Iterator[Finding]:
    stages, given = s.arguments.pipeline_parallel_size, s.environ.get(_PARTITION)
    if stages == 1 or not model.layers:
        return
    if given is None:
        if stages > model.layers:
            evidence = f"The model has {model.layers} layers for {stages} pipeline stages."
            yield Finding(
                "model-does-not-split", "warning", evidence, f"--pipeline-parallel-size {model.layers}"
            )
        return
    counts = [int(word) if re.fullmatch(r"\s*[0-9]{1,9}\s*", word) else -1 for word in given.split(",")]
    if len(counts) != stages or min(counts) < 0 or sum(counts) != model.layers:
        yield Finding(
            "model-does-not-split",
            error_if(sure and (model.plain or len(counts) != stages)),
            f"{assignment(_PARTITION, given[:200])} should be {stages} numbers "
            f"that add up to the model's {model.layers} layers.",
            f"unset {_PARTITION}",
        )


def _overrides(text: str | None) -> dict[str, Any] | None:
    """None where they cannot be read, and so may change any shape."""
    try:
        overrides = {} if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return None
    return overrides if isinstance(overrides, dict) else None
