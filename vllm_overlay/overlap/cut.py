"""Decides from a piece's graph whether it treats each token apart, and finds the tokens in its tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import FloorDiv

_COLLECTIVES = {"all_reduce", "overlay_add_norm", "overlay_qk_norm"}
_BY_TOKEN = _COLLECTIVES | {
    *("moe_forward", "moe_forward_shared", "transformers_moe_forward", "fused_experts"),
    *("bf16x3_router_gemm", "sm90_bf16x3_router_gemm", "fp32_router_gemm_dispatch"),
    *("cuda_flashinfer_bf16_gemm", "cuda_skinny_unquantized_gemm", "triton_w4a16_gemm"),
    *("fp8_gemm_nt_op", "int8_scaled_mm_func", "w8a8_triton_block_scaled_mm_func", "bmm_fp8"),
    *("flashinfer_fp8_blockscale_gemm", "dynamic_flashinfer_deepgemm_blockscale_gemm"),
    *("marlin_gemm", "flashinfer_mm_fp4", "flashinfer_mm_bf16_fp4", "mm_mxfp8"),
    *("flashinfer_nvfp4_quantize", "flashinfer_mxfp4_quantize", "act_nvfp4_quant"),
    *("mxfp8_quantize", "flashinfer_mxfp8_quantize_8x4"),
    *("flashinfer_rotary_embedding", "mrope", "fla_rms_norm_gated"),
}
"""The operators in the `vllm` namespace that read no state of the step. Any other one might."""
_ACROSS_TOKENS = {"arange", "cumsum", "cumprod", "roll", "flip", "unfold", "conv1d"}
_EMPTY = {"empty", "empty_like", "new_empty"}
_UNIFORM = _EMPTY | {"empty_strided", "zeros", "new_zeros", "ones", "new_ones", "full", "new_full", "expand"}
_VIEWS = {"view", "reshape"}


@dataclass(frozen=True)
class Cut:
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    """For each tensor, the dimension of its tokens, or None. A number that counts the tokens has 0."""
    blank: frozenset[int]
    """The outputs that the piece only allocates, for the attention to fill."""


def communicates(graph: fx.Graph) -> bool:
    return any(_vllm_operator(node) in _COLLECTIVES for node in graph.nodes)


def find_cut(graph: fx.Graph) -> Cut | str:
    """Takes Dynamo's graph of one piece. Gives its Cut, or the reason why it has none.

    A batch holds many requests' tokens, and only vLLM's own operators can tell where one ends. So plain torch
    code that serves a batch rightly keeps tokens apart. The checks here are for the exceptions.
    """
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and (obstacle := _obstacle(node)):
            return obstacle
    results = tree_leaves(graph.output_node().args[0])
    inputs, outputs = (
        [_value(node) for node in nodes] for nodes in (graph.find_nodes(op="placeholder"), results)
    )
    counts = {size.node.expr for tensor in _tensors(inputs) for size in _token_sizes(tensor)}
    if not all(_can_be_sliced(value, counts) for value in (*inputs, *outputs)):
        return "a tensor does not hold its tokens one after another"
    blank = frozenset(place for place, node in enumerate(results) if _is_blank(node))
    taken, given = (tuple(_dimension(value, counts) for value in values) for values in (inputs, outputs))
    return Cut(taken, given, blank)


def _obstacle(node: fx.Node) -> str | None:
    name, operator = _name(node), _vllm_operator(node)
    if operator and operator not in _BY_TOKEN:
        return f"vLLM's operator {operator} may read the whole step"
    read = _tensors([_value(each) for each in node.all_input_nodes])
    written = read[:1] if name == "setitem" else _tensors(_value(node))
    takes_tokens = any(map(_token_sizes, read))
    # A quantiser's scales may fill whole tiles. Plain torch that pads the tokens to those could shift them.
    tiled = any(_is_rounded_up(size) for tensor in read for size in _token_sizes(tensor))
    may_round = tiled or bool(operator) or not takes_tokens
    for tensor in written:
        sizes = _token_sizes(tensor)
        if takes_tokens and not sizes:
            return f"{name} sums over the tokens, or stores them"
        if sizes and not takes_tokens and name not in _UNIFORM:
            return f"{name} depends on a token's place in the step"
        if (
            len(sizes) > 1
            or not all(_is_multiple(size) or (may_round and _is_rounded_up(size)) for size in sizes)
            or (sizes and name in _ACROSS_TOKENS)
        ):
            return f"{name} mixes tokens"
    indices = _tensors([_value(each) for each in node.all_input_nodes[1:]])
    picks = name in ("getitem", "index_select", "gather") and indices and _token_sizes(read[0])
    return f"{name} mixes tokens" if picks else None


def _can_be_sliced(value: Any, counts: set[Any]) -> bool:
    """Whether the value for fewer tokens is a slice of this one, with the same strides."""
    if isinstance(value, torch.SymInt):
        return value.node.expr in counts or not value.node.expr.free_symbols & counts
    if not isinstance(value, torch.Tensor):
        return True
    strides: Any = (
        stride for size, stride in zip(value.shape, value.stride(), strict=True) if not _is_one(size)
    )
    by_count = any(_is_symbolic(stride) and stride.node.expr.free_symbols & counts for stride in strides)
    return not by_count and all(size.node.expr.is_Symbol for size in _token_sizes(value))


def _dimension(value: Any, counts: set[Any]) -> int | None:
    if isinstance(value, torch.Tensor):
        return next((place for place, size in enumerate(value.shape) if _is_symbolic(size)), None)
    return 0 if isinstance(value, torch.SymInt) and value.node.expr in counts else None


def _is_blank(node: Any) -> bool:
    def only_viewed(made: fx.Node) -> bool:
        return all(
            user.op == "output" or (_name(user) in _VIEWS and only_viewed(user)) for user in made.users
        )

    while isinstance(node, fx.Node) and _name(node) in _VIEWS:
        node = node.args[0]
    return isinstance(node, fx.Node) and _name(node) in _EMPTY and only_viewed(node)


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _token_sizes(tensor: torch.Tensor) -> list[Any]:
    """The sizes that count tokens. vLLM compiles for any number of those, and fixes every other size."""
    return [size for size in tensor.shape if _is_symbolic(size)]


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _is_one(size: Any) -> bool:
    return not _is_symbolic(size) and size == 1


def _is_multiple(size: Any) -> bool:
    factor, rest = size.node.expr.as_coeff_Mul()
    return bool(factor.is_Integer and rest.is_Symbol)


def _is_rounded_up(size: Any) -> bool:
    """Whether it is a multiple of the tokens after they have been rounded up to whole tiles."""
    factor, tiles = size.node.expr.as_coeff_Mul()
    whole = isinstance(tiles, FloorDiv) and factor % tiles.divisor == 0
    return bool(whole and (tiles.base - tiles.divisor + 1).is_Symbol)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _vllm_operator(node: fx.Node) -> str | None:
    is_operator = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return _name(node) if is_operator and str(node.target).startswith("vllm.") else None
