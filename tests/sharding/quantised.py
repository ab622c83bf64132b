"""Writes and reads one matrix in each format of `configs.FORMATS`.

Scales are powers of two, so bf16 holds every weight exactly. They vary, so a scale out of place shows.
"""

import torch

from tests.sharding.configs import FORMATS

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble of a word in which AWQ keeps each of eight neighbours."""


def matrix(name, random, outputs, inputs):
    """A matrix as floats, and as the tensors of a checkpoint."""
    section = FORMATS[name]
    scheme = _scheme(section)
    if "bits" in section or section.get("format") == "pack-quantized":
        return _packed_matrix(section, random, outputs, inputs)
    levels = torch.randint(-7, 8, (outputs, inputs), generator=random)
    if "block" in name:
        scales = _scales(random, inputs, outputs // 128, inputs // 128)
    elif scheme.get("strategy") == "channel":
        scales = _scales(random, inputs, outputs, 1)
    else:  # vLLM would requantise a fused layer whose parts differ in their one scale.
        scales = torch.tensor(2.0**-6)
    parts = {
        "weight": levels.to(torch.int8 if scheme.get("type") == "int" else torch.float8_e4m3fn),
        "weight_scale_inv" if name == "block-fp8" else "weight_scale": scales,
    }
    return levels * _spread(scales, levels), parts | (
        {"input_scale": torch.ones(1)} if "static" in name else {}
    )


def _packed_matrix(section, random, outputs, inputs):
    scheme, bits = _scheme(section), _bits(section)
    group, middle = max((scheme or section).get("group_size", 0), 0) or inputs, 1 << bits - 1
    levels = middle + torch.randint(-7, 8, (outputs, inputs), generator=random)
    scales = _scales(random, inputs, outputs, inputs // group)
    asymmetric = section["quant_method"] == "awq" or scheme.get("symmetric") is False
    zeros = middle + torch.randint(-1, 2, scales.shape, generator=random) * asymmetric
    if scheme:
        parts = {"weight_packed": _pack(levels, section), "weight_scale": scales.bfloat16()}
        parts["weight_shape"] = torch.tensor([outputs, inputs])
        parts |= {"weight_zero_point": _pack(zeros.t(), section).t()} if asymmetric else {}
    elif _is_awq(section):
        parts = {"qweight": _pack(levels.t(), section), "qzeros": _pack(zeros.t(), section)}
    else:  # GPTQ stores each zero point less one.
        parts = {"qweight": _pack(levels, section).t(), "qzeros": _pack(zeros.t() - 1, section)}
        parts |= {"g_idx": (torch.arange(inputs) // group).int()} if section["quant_method"] == "gptq" else {}
    parts |= {} if scheme else {"scales": scales.t().half()}
    return (levels - _spread(zeros, levels)) * _spread(scales, levels), parts


def floats(name, parts):
    """The matrix that a layer's tensors stand for, by the same names."""
    section = FORMATS[name]
    if "qweight" in parts:
        awq = _is_awq(section)
        levels = _unpack(parts["qweight"], section).t() if awq else _unpack(parts["qweight"].t(), section)
        zeros = _unpack(parts["qzeros"], section).t() + (not awq)
        return (levels - _spread(zeros, levels)) * _spread(parts["scales"].t().float(), levels)
    if "weight_packed" in parts:
        levels, zeros = _unpack(parts["weight_packed"], section), 1 << _bits(section) - 1
        if not _scheme(section)["symmetric"]:
            zeros = _spread(_unpack(parts["weight_zero_point"].t(), section).t(), levels)
        return (levels - zeros) * _spread(parts["weight_scale"].float(), levels)
    levels, scales = parts["weight"].float(), parts.get("weight_scale_inv", parts.get("weight_scale")).float()
    return levels * _spread(scales if scales.dim() == 2 else scales.unique().squeeze(0), levels)


def leaving_plain(section, modules):
    """The config's section, which also lists the modules that are not quantised."""
    method = section["quant_method"]
    if method == "gptq":
        return section | {"dynamic": {f"-:.*{'.'.join(name.split('.')[-2:])}$": {} for name in modules}}
    if method == "auto-round":
        return section | {"extra_config": {name: {"bits": 16} for name in modules}}
    return section | {"ignore" if method == "compressed-tensors" else "modules_to_not_convert": modules}


def _scheme(section):
    return section["config_groups"]["group_0"]["weights"] if "config_groups" in section else {}


def _scales(random, inputs, *shape):
    """They keep a product about as large as its input."""
    return 2.0 ** (torch.randint(-1, 1, shape, generator=random) - 1 - inputs.bit_length() // 2)


def _spread(shared, full):
    """Gives each weight the value of its group."""
    for dim in range(shared.dim()):
        shared = shared.repeat_interleave(full.shape[dim] // shared.shape[dim], dim)
    return shared


def _bits(section):
    return section.get("bits") or _scheme(section)["num_bits"]


def _is_awq(section):
    return "awq" in section.get("packing_format", section["quant_method"])


def _shifts(section):
    """Where in a word each of the neighbours that share it lies."""
    bits = _bits(section)
    return bits * torch.tensor(_AWQ_ORDER if _is_awq(section) else range(32 // bits))


def _pack(levels, section):
    shifts = _shifts(section)
    return (levels.reshape(len(levels), -1, len(shifts)) << shifts).sum(-1).int()


def _unpack(words, section):
    return (words.unsqueeze(-1).long() >> _shifts(section) & (1 << _bits(section)) - 1).flatten(1)
