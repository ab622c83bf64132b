"""Rewrites all-reduce, then add and RMS norm, into our one operator. It needs no FlashInfer."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.distributed import get_tp_group

from vllm_overlay.integration import fused_norm, group

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten.reshape.default, torch.ops.aten.alias.default)
_CASTS = (torch.ops.prims.convert_element_type.default, torch.ops.aten._to_copy.default)


def passes() -> list[InductorPass]:
    return [AddNormFusion()] if group.has_tuned_path() else []


class AddNormFusion(InductorPass):
    def uuid(self) -> str:
        return str(self.hash_source(self, _partial_sums, _is_idle_view, _weight, fused_norm._shapes))

    def __call__(self, graph: fx.Graph) -> None:
        for norm in graph.find_nodes(op="call_function", target=torch.ops.vllm_ir.fused_add_rms_norm.default):
            first, second, scales, epsilon, *narrower = norm.args
            if scales is None or norm.kwargs or any(narrower):
                continue
            weight, gemma = _weight(scales)
            if len({node.meta["val"].dtype for node in (first, second, weight)}) > 1:
                continue
            for total, residual in ((first, second), (second, first)):
                if total is not residual and (chain := _partial_sums(total)):
                    norm.target = torch.ops.vllm.overlay_add_norm.default
                    norm.args = chain[-1].args[0], residual, weight, epsilon, gemma
                    norm.meta.pop("eager_input_vals", None)
                    for node in chain:
                        graph.erase_node(node)
                    break


def _partial_sums(node: fx.Node) -> list[fx.Node]:
    """The nodes from `node` back to a tensor-parallel all-reduce whose result nothing else reads."""
    chain = []
    while len(node.users) == 1:
        chain.append(node)
        if node.target is torch.ops.vllm.all_reduce.default:
            name = node.kwargs.get("group_name") or node.args[1]
            return chain if name == get_tp_group().unique_name else []
        if not _is_idle_view(node):
            break
        node = node.all_input_nodes[0]
    return []


def _is_idle_view(node: fx.Node) -> bool:
    if node.target not in _VIEWS:
        return False
    return statically_known_true(sym_eq(node.meta["val"].shape, node.all_input_nodes[0].meta["val"].shape))


def _weight(scales: fx.Node) -> tuple[fx.Node, bool]:
    """Gemma's norm passes `weight.float() + 1`, which our kernel works out itself."""
    if scales.target is not torch.ops.aten.add.Tensor or scales.args[1:] != (1,) or scales.kwargs:
        return scales, False
    if scales.meta["val"].dtype != torch.float32:
        return scales, False
    [weight] = scales.all_input_nodes
    return weight.all_input_nodes[0] if weight.target in _CASTS else weight, True
