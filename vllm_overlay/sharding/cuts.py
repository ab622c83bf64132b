"""Which parts of a model stock vLLM cannot cut among the ranks, and the least that they must grow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_overlay.sharding.dimensions import Dimensions
from vllm_overlay.sharding.families import Family
from vllm_overlay.sharding.formats import Format
from vllm_overlay.sharding.layout import Layout
from vllm_overlay.utils.sizes import cdiv

_VOCABULARY_STEP = 64
"""vLLM rounds every vocabulary up to a multiple of this."""
_PLAIN_STEP = 32
"""Keeps an unquantised shard's rows aligned for every GEMM and MoE kernel."""
_MARLIN_INPUTS, _MARLIN_OUTPUTS = 128, 64
_FINEST_GROUP = 32
"""vLLM splits the groups of some formats' experts down to this, where a shard would cut them."""
_FP8_CAPABILITY = (8, 9)


def round_up(amount: int, step: int) -> int:
    return cdiv(amount, step) * step


def padded_vocabulary(vocabulary: int, ranks: int) -> int:
    """The head's rows: as vLLM rounds them up, or more where the ranks do not divide those."""
    rows = round_up(vocabulary, _VOCABULARY_STEP)
    return round_up(vocabulary, _VOCABULARY_STEP * ranks) if rows % ranks else rows


@dataclass(frozen=True)
class Cuts:
    family: Family
    model: Dimensions
    format: Format
    layout: Layout

    @property
    def ranks(self) -> int:
        return self.layout.tensor_parallel

    def misfits(self) -> list[str]:
        """The parts, as keys of `padding.LABELS` or "tower" or "draft", at which stock vLLM would stop."""
        model, ranks = self.model, self.ranks
        values = model.linear_value_heads * model.linear_value_size
        # The model's own name for it is "shared_expert" or "shared_experts".
        shared = "mlp.shared_expert" + "s" * (not self.family.gated_queries) + ".down_proj"
        fails = {
            "heads": model.heads % ranks
            or self._cuts_groups(model.heads * model.head_size, model.attention_layers, "self_attn.o_proj"),
            "kv_heads": (model.kv_heads % ranks and ranks % model.kv_heads) or self._cuts_kv_blocks(),
            "linear_key_heads": model.linear_key_heads % ranks
            or self._cuts_groups(values, model.linear_layers, "linear_attn.out_proj"),
            "mlp_width": self._cuts_groups(model.mlp_width, model.mlp_layers, "mlp.down_proj"),
            "expert_width": self.cuts_experts(self._stock_expert_step()),
            "shared_expert_width": self._cuts_groups(model.shared_expert_width, model.expert_layers, shared),
            "vocabulary": round_up(model.vocabulary, _VOCABULARY_STEP) % ranks,
            "tower": not self.layout.whole_tower and any(size % ranks for size in model.tower_cuts),
            "draft": self.layout.own_drafts and self.family.drafts and model.hidden % ranks,
        }
        return [part for part, remainder in fails.items() if remainder]

    def cuts_experts(self, step: int) -> bool:
        """Whether an expert's shards are uneven or, where quantised, not multiples of `step`."""
        block = (
            "block_sparse_moe.experts.0.w2" if self.family.norms_across_heads else "mlp.experts.0.down_proj"
        )
        width, layers = self.model.expert_width, self.model.expert_layers
        return not self.layout.expert_parallel and self._cuts_groups(width, layers, block, step)

    def attention(self) -> tuple[int, int, int]:
        """The padded heads and KV heads, and the copies of each KV head.

        A rank gets as few KV heads as can be, since they set the size of its cache. Those that are then
        spare hold copies, where that leaves it fewer query heads.
        """
        model, ranks = self.model, self.ranks
        queries, held = model.heads // model.kv_heads, cdiv(model.kv_heads, ranks)
        while True:
            counts = range(1, min(queries, held * ranks // model.kv_heads) + 1)
            if options := [(cdiv(queries, n), n) for n in counts if self._attention_fits(held, n)]:
                each, copies = min(options)
                return each * held * ranks, held * ranks, copies
            held += 1

    def linear_attention(self) -> tuple[int, int]:
        """The padded key heads and value heads."""
        model = self.model
        ratio, held = (
            model.linear_value_heads // model.linear_key_heads,
            cdiv(model.linear_key_heads, self.ranks),
        )
        while not self._fits(held * ratio * model.linear_value_size, held * model.linear_key_size):
            held += 1
        return held * self.ranks, held * self.ranks * ratio

    def width(self, true: int, *, routed: bool = False) -> int:
        """The padded width of an MLP, or of a routed expert."""
        tile = _MARLIN_OUTPUTS if routed else _MARLIN_INPUTS
        step = math.lcm(tile, self.format.group) if self.format.method else _PLAIN_STEP
        return round_up(true, self.ranks * step)

    def _attention_fits(self, held: int, copies: int) -> bool:
        size, group = self.model.head_size, self.format.group
        queries = self.model.heads // self.model.kv_heads
        each = cdiv(queries, copies)
        if copies > 1:
            # Heads then change places, so none of the runs that move may share a scale with another.
            moved = (queries, each, 1) if self.format.blocks else (queries, each)
            if any(heads * size % group for heads in moved):
                return False
            # Otherwise a padded query head sits beside real values and puts out their mean, which only zero
            # columns cancel. And a norm across heads needs Q and K padded by one share, for its one epsilon.
            if queries % copies and (self.format.row_scales or self.family.norms_across_heads):
                return False
        return self._fits(held * each * size, held * size)

    def _fits(self, inputs: int, keys: int) -> bool:
        """Whether the kernels take a rank's attention, by the widths of its result and of its keys."""
        if not self.format.method:
            return True
        group = self.format.group
        # A fused projection puts out the keys, and as many values or linear-attention queries.
        key_step = math.lcm(_MARLIN_OUTPUTS // 2, group if self.format.blocks else 1)
        return inputs % math.lcm(_MARLIN_INPUTS, group) == 0 and keys % key_step == 0

    def _cuts_groups(self, width: int, layers: Sequence[int], module: str, step: int | None = None) -> bool:
        """Whether a row-parallel layer's shards are uneven, or end inside a quantisation group."""
        if width % self.ranks:
            return True
        # Where layers differ in their groups, only the smallest is sure to apply.
        group = min(self.format.groups, default=1)
        # Integers come in whole groups only, so a layer of another width is not quantised.
        if width // self.ranks % (step or group) == 0 or (width % group and not self.format.blocks):
            return False
        return self._is_quantised(layers, module)

    def _cuts_kv_blocks(self) -> bool:
        width = max(1, self.model.kv_heads // self.ranks) * self.model.head_size
        return (
            self.format.blocks
            and (self.model.kv_heads * self.model.head_size) % self.format.group == 0
            and width % self.format.group > 0
            and self._is_quantised(self.model.attention_layers, "self_attn.k_proj")
        )

    def _is_quantised(self, layers: Sequence[int], module: str) -> bool:
        samples = {*layers[:1], *layers[len(layers) // 2 :][:1], *layers[-1:]}
        return any(self.format.covers(f"layers.{layer}.{module}") for layer in samples)

    def _stock_expert_step(self) -> int:
        """What stock vLLM needs a quantised expert's shard to be a multiple of."""
        group = min(self.format.groups, default=1)
        if self.format.method == "compressed-tensors":
            return group
        if self.format.method == "fp8":
            if self.layout.moe_backend != "auto":  # vLLM then pads the shards itself.
                return 1
            # Only Triton's kernels take finer blocks, and they need FP8 arithmetic.
            if (self.layout.capability or _FP8_CAPABILITY) < _FP8_CAPABILITY:
                return group
        return min(group, _FINEST_GROUP)
