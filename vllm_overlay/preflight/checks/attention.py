"""Whether some attention back end can run this model, with this KV cache, on these cards."""

from collections.abc import Iterator

from vllm_overlay import VLLM_VERSION
from vllm_overlay.preflight import facts
from vllm_overlay.preflight.change import Change, Offer, flag
from vllm_overlay.preflight.checks.card import newer_cards, on_cards, severity
from vllm_overlay.preflight.context import CheckContext
from vllm_overlay.preflight.finding import Finding
from vllm_overlay.preflight.flags import json_object
from vllm_overlay.preflight.model.attention import PLAIN_CACHES, SelectorConfig, obstacles
from vllm_overlay.preflight.model.model import ModelFacts
from vllm_overlay.preflight.wording import nearest

_TURING, _TOO_WIDE_FOR_TURING = 75, 512
_LET_VLLM_CHOOSE = flag("--attention-backend", None)


def backend_name(ctx: CheckContext) -> Iterator[Finding]:
    name, known = (ctx.arguments.attention_backend or "auto").upper(), facts.names("attention_backends")
    if name != "AUTO" and name not in known:
        # Only a slip of the pen: a name that is merely alike may be another vendor's.
        near = nearest(name[:40], [each for each in known if each[0] == name[0]], 0.75)
        yield Finding.advising(
            "attention-unsupported",
            severity(ctx, True),
            f"vLLM {VLLM_VERSION} has no attention back end {name[:40]!r}.",
            Offer(
                "",
                [flag("--attention-backend", near)] * bool(near) + [_LET_VLLM_CHOOSE],
                "Leave the flag out.",
            ),
        )


def backends(ctx: CheckContext) -> Iterator[Finding]:
    model = ctx.model
    if not model or not model.shapes.heads:
        return
    # vLLM's own code may give a model, or some of its layers, a back end that is not judged here.
    options = (json_object(ctx.arguments.attention_config) or {}).keys() - {"backend"}
    plain = not any("backend" in key for key in options) and "VLLM_MLA_DISABLE" not in ctx.environ
    for capability in (each for each in ctx.capabilities if each >= _TURING):
        selector = SelectorConfig(model.attention, capability, model.dtype(capability), model.cache)
        forced = model.forced_backend(capability)
        chosen = model.chosen_backend or forced
        if found := obstacles(selector, chosen):
            if not obstacles(selector._replace(cache="auto"), chosen):
                name, otherwise = "kv-cache-unsupported", "Use a newer card."
            else:
                name, otherwise = "attention-unsupported", "Use a card that vLLM has this attention for."
            why = "; ".join(f"{backend} {obstacle}" for backend, obstacle in found.items())
            lead = (
                "This model gets one attention back end"
                if chosen and not model.chosen_backend
                else "Attention cannot run"
            )
            whose = " The checkpoint asks for that cache." * (
                model.cache != (ctx.arguments.kv_cache_dtype or "auto")
            )
            yield Finding.advising(
                name,
                severity(ctx, plain and model.familiar, capability),
                f"{lead} on {on_cards(ctx, capability)}: {why}.{whose}",
                Offer("", _changes(ctx, model, selector), otherwise),
            )
            return
        wide = max(model.attention.head_sizes, default=0)
        if capability == _TURING and wide >= _TOO_WIDE_FOR_TURING and chosen in (None, "TRITON_ATTN"):
            yield Finding.advising(
                "attention-unsupported",
                "warning",
                f"Heads of {wide} are reported to overflow the 64 KiB of shared memory "
                f"that Triton's attention has on {on_cards(ctx, capability)}: "
                '"out of resource: shared memory".',
                Offer("Use the newer cards:", newer_cards(ctx, capability), "Use an Ampere card or newer."),
            )
            return


def scaled_cache(ctx: CheckContext) -> Iterator[Finding]:
    """Finds an E5M2 cache under a checkpoint whose scales are for E4M3."""
    model = ctx.model
    if not model or model.cache != "fp8_e5m2" or not model.shapes.heads:
        return
    stored = model.quantisation.stored
    if stored == "fp8" or stored.startswith("modelopt") or model.quantisation.cache:
        caches = [flag("--kv-cache-dtype", name) for name in ("fp8", "auto", "float16")]
        yield Finding.advising(
            "kv-cache-unsupported",
            severity(ctx, model.familiar),
            f"vLLM refuses an fp8_e5m2 cache for {stored} checkpoints, which may bring scales for fp8_e4m3.",
            Offer("", caches, "Use another type of cache."),
        )


def _changes(ctx: CheckContext, model: ModelFacts, selector: SelectorConfig) -> list[Change]:
    """What might make it run, the least change first."""
    given = ctx.arguments
    unchosen = [_LET_VLLM_CHOOSE] * bool(given.attention_backend)
    caches = ["fp8"] * (model.cache not in (*PLAIN_CACHES, "fp8")) + [
        "auto",
        selector.dtype,
        "int8_per_token_head",
    ]
    cached = [flag("--kv-cache-dtype", name) for name in caches if name not in (model.cache, "float32")]
    typed = [flag("--dtype", "auto")] * (given.dtype not in (None, "auto"))
    both = [first | second for first in unchosen + typed for second in cached]
    return unchosen + cached + typed + both + newer_cards(ctx, selector.capability)


CHECKS = (backend_name, backends, scaled_cache)
