"""Decides whether a model needs padding for a layout, and what."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vllm_overlay.sharding.cuts import Cuts, padded_vocabulary
from vllm_overlay.sharding.dimensions import Dimensions, count, read_dimensions, section, text_section
from vllm_overlay.sharding.families import FAMILIES, family_of
from vllm_overlay.sharding.formats import read_format
from vllm_overlay.sharding.layout import Layout
from vllm_overlay.sharding.padding import LABELS, Growth, Padding, Refusal

MAX_RANKS = 256
_WHOLE = {"tower": "vision tower", "draft": "draft layer"}
_PLAIN_BYTES = 2


def decide(config: Mapping[str, Any], layout: Layout) -> Padding | Refusal | None:
    """What a server of this layout does with the model whose config.json this is, after --hf-overrides.

    None leaves it to stock vLLM: the model divides, or its config says too little. Of a family that we do
    not know, only the attention heads are judged. VLLM_OVERLAY_PADDING is for the caller to heed.
    """
    if not 1 < layout.tensor_parallel <= MAX_RANKS:
        return None
    if not (family := family_of(config)):
        return _unknown_family(config, layout)
    if not (model := read_dimensions(config, family)):
        return None
    cuts = Cuts(family, model, read_format(config), layout)
    if not (misfits := cuts.misfits()):
        return None
    if obstacle := _obstacle(config, cuts, misfits):
        what = [_WHOLE.get(part) or f"{LABELS[part]} ({getattr(model, part)})" for part in misfits]
        return _refusal(
            layout,
            what,
            f"Padding does not work with {obstacle}.",
            lambda size: not replace(cuts, layout=replace(layout, tensor_parallel=size)).misfits(),
        )
    return _padding(cuts, misfits)


def _padding(cuts: Cuts, misfits: list[str]) -> Padding:
    model, ranks, copies = cuts.model, cuts.ranks, 1
    sizes: dict[str, Any] = {}
    if "heads" in misfits or "kv_heads" in misfits:
        sizes["heads"], sizes["kv_heads"], copies = cuts.attention()
    if "linear_key_heads" in misfits:
        sizes["linear_key_heads"], sizes["linear_value_heads"] = cuts.linear_attention()
    for part in ("mlp_width", "shared_expert_width"):
        if part in misfits:
            sizes[part] = cuts.width(getattr(model, part))
    # Stock vLLM would split some experts' groups, for a slower kernel that not every card has.
    if cuts.cuts_experts(cuts.format.group):
        sizes["expert_width"] = cuts.width(model.expert_width, routed=True)
    if "vocabulary" in misfits:
        sizes["vocabulary"] = padded_vocabulary(model.vocabulary, ranks)
    padded = replace(model, **sizes)

    whole_draft_input = cuts.layout.own_drafts and cuts.width(model.hidden) != model.hidden
    whole = model.tower_parameters * ("tower" in misfits) + 2 * model.hidden**2 * whole_draft_input
    weight_bytes = _weight_bytes(cuts, model)
    return Padding(
        ranks=ranks,
        grown={
            part: Growth(getattr(model, part), sizes[part])
            for part in LABELS
            if getattr(padded, part) != getattr(model, part)
        },
        kv_copies=copies,
        whole_tower="tower" in misfits,
        whole_draft_input=whole_draft_input,
        weight_bytes=weight_bytes,
        added_bytes=(_weight_bytes(cuts, padded) - weight_bytes + whole * _PLAIN_BYTES * (ranks - 1))
        // ranks,
        cache_factor=padded.kv_heads / model.kv_heads,
    )


def _weight_bytes(cuts: Cuts, model: Dimensions) -> int:
    """The matrices' bytes, with every layer in the checkpoint's main format and no scales."""
    attention = model.head_size * ((2 + cuts.family.gated_queries) * model.heads + 2 * model.kv_heads)
    keys, values = (
        model.linear_key_heads * model.linear_key_size,
        model.linear_value_heads * model.linear_value_size,
    )
    rows = (
        len(model.attention_layers) * attention
        + len(model.linear_layers) * (2 * keys + 3 * values)
        + len(model.mlp_layers) * 3 * model.mlp_width
        + len(model.expert_layers) * 3 * (model.experts * model.expert_width + model.shared_expert_width)
    )
    plain = model.hidden * model.vocabulary * (2 - model.tied) + model.tower_parameters
    return max(1, model.hidden * rows * cuts.format.bits // 8 + plain * _PLAIN_BYTES)


def _obstacle(config: Mapping[str, Any], cuts: Cuts, misfits: list[str]) -> str | None:
    """What keeps a model of a known family from being padded."""
    family, weights, layout, text = cuts.family, cuts.format, cuts.layout, text_section(config)
    own_code = family.on_transformers and "AutoModel" in section(config, "auto_map")
    implementations = ("auto", "transformers" if family.on_transformers else "vllm")
    moves_keys = family.norms_across_heads and ("heads" in misfits or "kv_heads" in misfits)
    obstacles = {
        weights.unknown: weights.unknown,
        " or ".join(layout.obstacles): layout.obstacles,
        "weights that are quantised as they load": layout.quantization and not weights.method,
        "a quantised embedding or head": weights.quantises_vocabulary and "vocabulary" in misfits,
        "this model's scales for the KV cache": weights.scales_cache and moves_keys,
        "this model's draft layer": layout.own_drafts and not family.drafts,
        "experts under data parallelism": layout.replicas > 1 and cuts.model.expert_width,
        f"--model-impl {layout.model_impl}": layout.model_impl not in implementations,
        "a model's own code": own_code,
        "layers of different shapes": text.get("per_layer_config"),
    }
    return next((what for what, applies in obstacles.items() if applies), None)


def _unknown_family(config: Mapping[str, Any], layout: Layout) -> Refusal | None:
    text = text_section(config)
    heads = count(text, "num_attention_heads")
    if heads % layout.tensor_parallel == 0:
        return None
    kv_heads = 1 if text.get("kv_lora_rank") else count(text, "num_key_value_heads") or heads
    return _refusal(
        layout,
        [f"{LABELS['heads']} ({heads})"],
        f"Padding knows only these families: {', '.join(family.name for family in FAMILIES)}.",
        lambda size: heads % size == 0 and not (kv_heads % size and size % kv_heads),
    )


def _refusal(layout: Layout, parts: list[str], why: str, divides: Callable[[int], bool]) -> Refusal:
    ranks = layout.tensor_parallel
    sizes = (1, *filter(divides, range(2, max(ranks, 8) + 1)))
    best = max(size for size in sizes if ranks % size == 0)
    return Refusal(
        f"At -tp {ranks}, the ranks cannot evenly share the model's {', '.join(parts)}. {why}",
        f"These tensor-parallel sizes need none: {', '.join(map(str, sizes))}. To use as many GPUs: "
        f"--tensor-parallel-size {best} --pipeline-parallel-size {layout.stages * ranks // best}",
        sizes,
    )
