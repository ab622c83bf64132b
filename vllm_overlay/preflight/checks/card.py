"""The model against the card: its architecture, quantisation, data type, KV cache and attention.

Plugins add methods and back ends. So these are errors only in `doctor`, and only where none is installed.
At a start they are warnings, until vLLM confirms them: see `hooks.confirm`.
"""

import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from vllm_overlay import VLLM_VERSION
from vllm_overlay.preflight import facts, layouts
from vllm_overlay.preflight.change import Change, Offer, flag
from vllm_overlay.preflight.context import CheckContext
from vllm_overlay.preflight.finding import Finding, Severity, error_if
from vllm_overlay.preflight.model.model import ModelFacts
from vllm_overlay.preflight.model.quantisation import needs
from vllm_overlay.preflight.model.sections import strings
from vllm_overlay.preflight.wording import described, listed, nearest
from vllm_overlay.sharding.dimensions import section

_UNLESS = "unless a plugin brings it"
_ANOTHER = "Use a checkpoint in another format, such as AWQ or GPTQ."


def severity(ctx: CheckContext, certain: object, capability: int | None = None) -> Severity:
    """An error only where nothing can overrule the rule. `capability` is that of the cards that it hits."""
    if capability is not None:  # Every rank asks about the first card.
        certain = certain and capability == ctx.capabilities[0] and ctx.will_use(len(ctx.cards(capability)))
    return error_if(certain and not ctx.starting and (ctx.pasted or not _has_plugins()))


def on_cards(ctx: CheckContext, capability: int) -> str:
    return f"{described(ctx.cards(capability))}, of compute capability {capability / 10}"


def newer_cards(ctx: CheckContext, capability: int) -> list[Change]:
    newer = [
        gpu for gpu in layouts.usable(ctx) if (gpu.compute_capability or (0, 0)) > divmod(capability, 10)
    ]
    return layouts.on(ctx, newer)


def architecture(ctx: CheckContext) -> Iterator[Finding]:
    model, known = ctx.model, facts.facts()
    if not model or not model.sure or ctx.arguments.model_impl not in (None, "auto", "vllm"):
        return
    names = strings(model.config.get("architectures"))
    stems = {re.sub(f"({known['architecture_suffixes']})$", "", name) for name in names}
    if not names or stems & set(facts.names("architectures")) or _transformers_may_run(model, names[0]):
        return
    name = names[0][:100]
    if version := known["architectures_removed"].get(name):
        fix = f"Use another model, or vLLM {version}, the last that had it."
    elif name in facts.names("architectures_in_plugins"):
        fix = "Install the plugin that it has moved to. vLLM's page of supported models names it."
    else:
        fix = "Use another model, or a vLLM that has it."
    evidence = f"Neither vLLM {VLLM_VERSION} nor Transformers has the architecture {name}, {_UNLESS}."
    yield Finding("architecture-unsupported", severity(ctx, True), evidence, fix)


def quantisation(ctx: CheckContext) -> Iterator[Finding]:
    model, asked = ctx.model, ctx.arguments.quantization
    stored = model.quantisation.stored if model else ""
    method = model.method if model else asked
    if (ctx.arguments.model or "").endswith(".gguf"):
        method = stored = "gguf"
    # Some checkpoints overrule the flag, so one that was not read leaves a doubt.
    sure = model.sure if model else bool(stored)
    unflagged = Offer("Let the checkpoint decide:", [flag("--quantization", None)] * bool(asked), _ANOTHER)
    if method is None and model:
        evidence = (
            f"The checkpoint is quantised with {stored[:40]!r}, and --quantization says {str(asked)[:40]!r}."
        )
        yield Finding.advising("quantisation-unsupported", severity(ctx, sure), evidence, unflagged)
    elif not method or method == "auto":
        return
    elif not (need := needs(method)):
        near = not stored and nearest(method[:40], facts.facts()["quantisation"], 0.75)
        yield Finding.advising(
            "quantisation-unsupported",
            severity(ctx, sure),
            f"vLLM {VLLM_VERSION} has no quantisation method {method[:40]!r}, {_UNLESS}."
            + (f" It has {near}." if near else ""),
            f"{_ANOTHER} Or install such a plugin." if stored else unflagged,
        )
    elif method in facts.names("quantisation_deprecated") and not ctx.arguments.allow_deprecated_quantization:
        evidence = f"vLLM refuses the quantisation method {method} as deprecated."
        allowed = Offer("", [flag("--allow-deprecated-quantization")], _ANOTHER)
        yield Finding.advising("quantisation-unsupported", severity(ctx, sure), evidence, allowed)
    elif model and not model.quantisation.values and re.search("awq|gptq", method) and model.files.complete:
        evidence = f"--quantization {method} loads weights that were saved so, and the config shows none."
        yield Finding.advising("quantisation-unsupported", "warning", evidence, unflagged)
    elif stored or not _quantises_at_load(method):
        for capability in [each for each in ctx.capabilities if each < need.capability][:1]:
            yield Finding.advising(
                "quantisation-unsupported",
                severity(ctx, sure, capability),
                f"{stored or method} needs compute capability {need.capability / 10}, "
                f"and cannot run on {on_cards(ctx, capability)}.",
                Offer(
                    "Use the newer cards:", newer_cards(ctx, capability), f"{_ANOTHER} Or use a newer card."
                ),
            )


def data_type(ctx: CheckContext) -> Iterator[Finding]:
    """Finds a data type that the card, the model or its quantisation refuses."""
    model, asked = ctx.model, ctx.arguments.dtype
    need = model and model.method and needs(model.method)
    old = [gpu for gpu in ctx.local.gpus if (gpu.compute_capability or (8, 0)) < (8, 0)]
    capability = min(ctx.capabilities, default=80)
    if asked == "bfloat16" and old:
        level = error_if(ctx.will_use(len(old)))  # No plugin changes this.
        evidence = f"There is no bfloat16 on {described(old)}: it needs compute capability 8.0."
    elif not model:
        return
    elif (dtype := model.dtype(capability)) == "float16" and model.refuses_float16:
        level, evidence = (
            severity(ctx, model.sure),
            f"vLLM refuses float16 for {model.model_type}, which overflows in it.",
        )
    elif need and dtype not in need.dtypes and capability >= need.capability and model.quantisation.values:
        level = severity(ctx, model.sure, None if asked not in (None, "auto") or not old else capability)
        evidence = (
            f"{model.method} takes {listed(need.dtypes[:2], 'or')}, and the model would run in {dtype}."
        )
        evidence += f" It cannot take float16, nor bfloat16 on {described(old)}." * bool(
            old and model.refuses_float16
        )
    else:
        return
    types = [flag("--dtype", name) for name in ("bfloat16", "float16", "float32")]
    otherwise = "Use a card of compute capability 8.0 or more." if old else "Use another checkpoint."
    yield Finding.advising(
        "dtype-unsupported", level, evidence, Offer("", types + newer_cards(ctx, 79) * bool(old), otherwise)
    )


def _quantises_at_load(method: str) -> bool:
    """Whether the flag, on a plain checkpoint, takes other code than the method of its name."""
    return method in ("fp8", "mxfp4", "mxfp8")


def _transformers_may_run(model: ModelFacts, name: str) -> bool:
    """Whether vLLM can fall back on Transformers' code for it, or on the model's own."""
    if any(key.startswith("AutoModel") for key in section(model.config, "auto_map")):
        return True
    listing = _transformers_models()
    return not listing or f'"{name}"' in listing or f'"{model.model_type}"' in listing


@cache
def _transformers_models() -> str:
    spec = importlib.util.find_spec("transformers")
    path = Path(spec.origin).parent / "models/auto/modeling_auto.py" if spec and spec.origin else None
    return path.read_text(encoding="utf-8") if path and path.is_file() else ""


def _has_plugins() -> bool:
    points = importlib.metadata.entry_points()
    groups = ("vllm.general_plugins", "vllm.platform_plugins")
    return any(
        not point.value.startswith("vllm.") for group in groups for point in points.select(group=group)
    )


CHECKS = (architecture, quantisation, data_type)
