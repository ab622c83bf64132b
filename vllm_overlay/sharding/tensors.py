"""Pads a checkpoint's tensors, by their names.

A padded head or column puts out zeros, or the layer after it has zeros for it, and mostly both. So the
model's sums gain only zeros. The vocabulary is not here: vLLM pads it, and cuts it from the logits.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from vllm_overlay.sharding.padded_tensor import pad
from vllm_overlay.sharding.padding import CannotPad
from vllm_overlay.sharding.recipe import Axis, Recipe, Run
from vllm_overlay.utils.sizes import cdiv

OUTPUTS, INPUTS = 0, 1
_OUTPUTS_FIRST = {
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "bias",
    "",
}
_INPUTS_FIRST = {"qweight", "qzeros", "scales"}
"""AWQ's and GPTQ's tensors."""
_SCALES = {"scales", "qzeros", "weight_scale", "weight_scale_inv", "weight_zero_point"}
_UNUSED = {"g_idx"}
"""vLLM drops these."""
_KEY_SCALES = (".k_scale", ".kv_scale", ".k_proj.output_scale")
"""The names that vLLM takes for the scale of the KV cache's keys."""
_PACKINGS = (1, 8, 4)
"""The weights in one number of a tensor."""
_FILLS = {"weight_scale_inv": 1}
"""What vLLM pads FP8 blocks with. Every other scale is 0, as a packed 0 need not stand for 0."""


class Rule(NamedTuple):
    module: str
    """A regular expression for the end of a module's name."""
    side: int
    axis: Axis


def rules(recipe: Recipe) -> list[Rule]:
    """A rule for each kind of module that grows."""
    head, linear = recipe.head_size, r"linear_attn\."
    heads, kv_heads = recipe.axis("heads", head), recipe.axis("kv_heads", head)
    keys = recipe.axis("linear_key_heads", recipe.linear_key_size)
    values = recipe.axis("linear_value_heads", recipe.linear_value_size)
    found = [
        Rule(r"self_attn\.q_proj", OUTPUTS, recipe.axis("heads", head * (1 + recipe.gated_queries))),
        Rule(r"self_attn\.[kv]_proj", OUTPUTS, kv_heads),
        Rule(r"self_attn\.o_proj", INPUTS, heads),
        Rule(linear + "(?:in_proj_qkv|conv1d)", OUTPUTS, keys.then(keys).then(values)),
        Rule(linear + "in_proj_z", OUTPUTS, values),
        Rule(linear + "(?:in_proj_[ab]|A_log|dt_bias)", OUTPUTS, recipe.axis("linear_value_heads")),
        Rule(linear + "out_proj", INPUTS, values),
    ]
    if recipe.norms_across_heads:
        found += [Rule(r"self_attn\.q_norm", OUTPUTS, heads), Rule(r"self_attn\.k_norm", OUTPUTS, kv_heads)]
    blocks = {
        "mlp": "mlp_width",
        "shared_experts?": "shared_expert_width",
        r"experts(?:\.\d+)?": "expert_width",
    }
    for block, part in blocks.items():
        width = recipe.axis(part)
        found += [
            Rule(block + r"\.(?:gate_proj|up_proj|w1|w3)", OUTPUTS, width),
            Rule(block + r"\.gate_up_proj", OUTPUTS, width.then(width)),
            Rule(block + r"\.(?:down_proj|w2)", INPUTS, width),
        ]
    return [rule for rule in found if rule.axis.padded != rule.axis.true]


def padded_weights(weights: Iterable[tuple[str, Tensor]], recipe: Recipe) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint as the padded model would have it."""
    # The experts' rules, which most tensors need, are tried first.
    patterns = [(re.compile(rf"\.{rule.module}(?:\.(\w+))?$"), rule) for rule in reversed(rules(recipe))]
    for name, tensor in weights:
        for pattern, rule in patterns:
            if match := pattern.search(name):
                yield name, _padded(name, match[1] or "", tensor, rule, recipe.groups)
                break
        else:
            # vLLM would take an expert that is too narrow, and cut it in the wrong places.
            if ".experts." in name and recipe.grows("expert_width") and tensor.numel() > 1:
                raise _unknown(name, tensor)
            yield name, tensor


def check_key_scales(names: Iterable[str], recipe: Recipe) -> None:
    """Refuses a checkpoint's scales for a quantised KV cache where a padded norm puts out larger keys."""
    scale = next((name for name in names if name.endswith(_KEY_SCALES)), None)
    if scale and recipe.norms_across_heads and recipe.grows("heads"):
        raise CannotPad(
            f"Padding makes this model's keys larger than the checkpoint's {scale} allows for. Leave out "
            "--kv-cache-dtype, or take a --tensor-parallel-size that divides the model."
        )


def _padded(name: str, kind: str, tensor: Tensor, rule: Rule, groups: tuple[int, ...]) -> Tensor:
    if kind == "weight_shape":
        shape = tensor.clone()
        shape[rule.side] = rule.axis.padded
        return shape
    if kind in _UNUSED or (kind == "bias" and rule.side == INPUTS):
        return tensor
    if tensor.numel() == 1 and (kind.endswith(("_scale", "_zero_point")) or not tensor.dim()):
        return tensor
    if kind in _INPUTS_FIRST:
        dim = 1 - rule.side
    elif kind in _OUTPUTS_FIRST:
        dim = rule.side + (not kind and tensor.dim() == 3)  # All of a layer's experts in one tensor.
    else:
        raise _unknown(name, tensor)
    if dim >= tensor.dim():
        raise _unknown(name, tensor)
    units = (*_PACKINGS, *groups) if kind in _SCALES else _PACKINGS
    if axis := _in_units(rule.axis, tensor.shape[dim], units):
        return pad(tensor, dim, axis.padded, axis.runs, _FILLS.get(kind, 0))
    if kind in _SCALES and rule.side == INPUTS and tensor.shape[dim] == 1:  # One scale for a whole row.
        return tensor
    raise _unknown(name, tensor)


@functools.cache
def _in_units(axis: Axis, size: int, units: tuple[int, ...]) -> Axis | None:
    """The axis of a tensor that has `size` places for it, each of which stands for one of `units` weights."""
    for unit in units:
        # Only the last group may be incomplete.
        edges = [axis.padded, *(edge for run in axis.runs for edge in (run.source, run.target))]
        edges += [run.length for run in axis.runs if run.source + run.length < axis.true]
        if cdiv(axis.true, unit) == size and not any(edge % unit for edge in edges):
            runs = tuple(Run(*(cdiv(n, unit) for n in run)) for run in axis.runs)
            return Axis(size, axis.padded // unit, runs)
    return None


def _unknown(name: str, tensor: Tensor) -> CannotPad:
    return CannotPad(
        f"The checkpoint's {name}, of shape {list(tensor.shape)}, cannot be padded. Take a "
        "--tensor-parallel-size that divides the model, and --pipeline-parallel-size for the other GPUs."
    )
