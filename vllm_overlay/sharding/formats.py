"""What padding needs to know of a checkpoint's quantisation."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import regex

from vllm_overlay.sharding.dimensions import count, section, text_section

_AUTO_ROUND_PACKINGS = ("auto_round:auto_gptq", "auto_round:auto_awq")
_TENSOR_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
_MAX_GROUP = 1024
_SECONDS = 0.5
"""Of CPU, for all the matching that one list of patterns ever does."""
_MAX_REPEATS = 10_000
"""`regex` unrolls counted repeats as it compiles, where its timeout does not reach."""


@dataclass(frozen=True)
class Format:
    method: str = ""
    """The config's `quant_method`; empty for plain weights."""
    bits: int = 16
    groups: tuple[int, ...] = ()
    """How many inputs share a scale. Layers may differ."""
    blocks: bool = False
    """As many outputs share it too."""
    row_scales: bool = False
    """Some packed integers have one scale for a row. No scale of 0 can then make a padded column zero."""
    unknown: str = ""
    """What about it cannot be padded."""
    quantises_vocabulary: bool = False
    scales_cache: bool = False
    only: tuple[str, ...] = ()
    """Patterns of the layers that are quantised, unless all are."""
    skipped: tuple[str, ...] = ()

    @property
    def group(self) -> int:
        """The least width that is a whole number of every layer's groups."""
        return math.lcm(*self.groups)

    def covers(self, module: str) -> bool:
        """Whether the config says that this module, such as `layers.3.mlp.down_proj`, is quantised."""
        names = [f"{prefix}.{module}" for prefix in ("model", "model.language_model")]

        def listed(patterns: tuple[str, ...]) -> bool:
            return any(map(_patterns(patterns).match, names))

        return bool(self.method) and (not self.only or listed(self.only)) and not listed(self.skipped)


def read_format(config: Mapping[str, Any]) -> Format:
    given = section(config, "quantization_config") or section(text_section(config), "quantization_config")
    if not given:
        return Format()
    method = str(given.get("quant_method"))[:40].lower()
    skipped = [given.get(key) for key in ("modules_to_not_convert", "ignored_layers", "ignore")]
    base = Format(method, skipped=tuple(_strings(skipped)))
    read = _READERS.get(method)
    found = read(base, given) if read else replace(base, unknown=f"{method} weights")
    return replace(found, groups=(), unknown="groups of that size") if found.group > _MAX_GROUP else found


def _integers(base: Format, schemes: list[Mapping[str, Any]], unknown: str) -> Format:
    """Packed integers. The first scheme is the default, and the others are those of single layers."""
    widths = [count(scheme, "bits", "w_bit") for scheme in schemes]
    if not widths[0] or not {*widths} <= {0, 4, 8, 16}:
        unknown = "weights of other than 4 or 8 bits"
    stated = [schemes[0], *(scheme for scheme in schemes if "group_size" in scheme)]
    groups = {count(scheme, "group_size", "q_group_size") for scheme in stated}
    return replace(
        base,
        bits=widths[0] or 16,
        groups=tuple(sorted(groups - {0})),
        row_scales=0 in groups,
        unknown=unknown,
    )


def _awq(base: Format, given: Mapping[str, Any]) -> Format:
    gemm = str(given.get("version", "gemm")).lower() == "gemm"
    found = _integers(base, [given], "" if gemm else "AWQ weights in another layout than GEMM")
    return replace(found, quantises_vocabulary=bool(given.get("lm_head")))


def _gptq(base: Format, given: Mapping[str, Any]) -> Format:
    dynamic = section(given, "dynamic")
    schemes = [given, *(section(dynamic, key) for key in dynamic)]
    reordered = any(scheme.get("desc_act") for scheme in schemes) and count(given, "group_size")
    return replace(
        _integers(base, schemes, "GPTQ weights in activation order" if reordered else ""),
        quantises_vocabulary=bool(given.get("lm_head")),
        only=tuple(_strings(given.get("modules_in_block_to_quantize"))),
        skipped=tuple(f"re:{key[2:]}" for key in _strings(list(dynamic)) if key.startswith("-:")),
    )


def _auto_round(base: Format, given: Mapping[str, Any]) -> Format:
    extra = section(given, "extra_config")
    layers = {name: section(extra, name) for name in _strings(list(extra))}
    whole = {name for name, scheme in layers.items() if count(scheme, "bits") >= 16}
    schemes = [given, *(scheme for name, scheme in layers.items() if name not in whole)]
    known = given.get("packing_format", _AUTO_ROUND_PACKINGS[0]) in _AUTO_ROUND_PACKINGS and all(
        scheme.get("data_type", "int") == "int" for scheme in schemes
    )
    return replace(
        _integers(base, schemes, "" if known else "AutoRound weights that are not packed integers"),
        quantises_vocabulary=any("lm_head" in name for name in layers.keys() - whole),
        skipped=tuple(f"re:{name}" if "*" in name else name for name in sorted(whole)),
    )


def _fp8(base: Format, given: Mapping[str, Any]) -> Format:
    if given.get("weight_block_size") is None:
        return replace(base, bits=8)
    block = _square(given["weight_block_size"])
    if not block or given.get("store_dtype"):
        return replace(base, unknown="FP8 weights in such blocks")
    return replace(base, bits=8, groups=(block,), blocks=True)


def _compressed_tensors(base: Format, given: Mapping[str, Any]) -> Format:
    listed = section(given, "config_groups")
    schemes = [section(listed, name) for name in listed]
    weights = [section(scheme, "weights") for scheme in schemes]
    packed = [scheme for scheme in schemes if _is_packed(scheme)]
    cache = section(given, "kv_cache_scheme")
    known = (
        given.get("format") in _TENSOR_FORMATS
        and not (given.get("sparsity_config") or given.get("transform_config"))
        and cache.get("strategy", "tensor") == "tensor"
        and all(map(_is_known_scheme, schemes))
    )
    blocks = {_square(each.get("block_structure")) for each in weights} - {0}
    groups = {count(each, "group_size") for each in weights} - {0}
    targets = tuple(_strings([scheme.get("targets") for scheme in schemes]))
    head = "Linear" in targets and not any("lm_head" in pattern for pattern in base.skipped)
    return replace(
        base,
        bits=min((count(each, "num_bits") for each in weights), default=16),
        groups=tuple(sorted(groups | blocks)),
        blocks=bool(blocks),
        row_scales=any(section(each, "weights").get("strategy") == "channel" for each in packed),
        unknown="" if known and schemes else "compressed-tensors weights of that scheme",
        quantises_vocabulary=head or any(re.search("lm_head|[eE]mbed", target) for target in targets),
        scales_cache=bool(cache),
        only=() if "Linear" in targets else targets,
    )


def _is_known_scheme(scheme: Mapping[str, Any]) -> bool:
    """Whether it is W4A16, W8A16 or W8A8, with its columns in their own order."""
    weights = section(scheme, "weights")
    strategy = weights.get("strategy")
    if weights.get("actorder") in (True, "group", "dynamic"):
        return False
    if _is_packed(scheme):
        return weights.get("num_bits") in (4, 8) and strategy in ("group", "channel")
    in_blocks = strategy == "block" and _square(weights.get("block_structure")) > 0
    return weights.get("num_bits") == 8 and (strategy in ("tensor", "channel") or in_blocks)


def _is_packed(scheme: Mapping[str, Any]) -> bool:
    """Whether it has integer weights and plain activations, as W4A16 and W8A16 do."""
    return section(scheme, "weights").get("type") == "int" and not section(scheme, "input_activations")


_READERS = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}


def _square(block: Any) -> int:
    """The side of a square block, or 0."""
    square = isinstance(block, list | tuple) and len(block) == 2 and block[0] == block[1]
    return count({"side": block[0]}, "side") if square else 0


def _strings(value: Any, depth: int = 2) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple) and depth:
        for item in value:
            yield from _strings(item, depth - 1)


class _Patterns:
    """A config's names of layers, and its regular expressions. Those match nothing once their time is up."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._names = [pattern for pattern in patterns if not pattern.startswith("re:")]
        self._expressions = [_compiled(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
        self._seconds = _SECONDS
        self.match = lru_cache(maxsize=None)(self._match)

    def _match(self, name: str) -> bool:
        if any(part in name for part in self._names):
            return True
        end = time.process_time() + self._seconds
        try:
            return any(
                expression.match(name, timeout=max(0, end - time.process_time()))
                for expression in filter(None, self._expressions)
            )
        except TimeoutError:
            self._expressions = []
            return False
        finally:
            self._seconds = end - time.process_time()


_patterns = lru_cache(maxsize=16)(_Patterns)


def _compiled(expression: str) -> Any:
    repeats = math.prod(max(1, int(count)) for count in re.findall(r"\{\s*([0-9]{1,9})", expression)[:99])
    try:
        return regex.compile(expression) if repeats <= _MAX_REPEATS else None
    except (regex.error, RecursionError):
        return None
