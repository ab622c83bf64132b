"""A model's layers beside the memory of each pipeline stage's cards."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_overlay.preflight.context import CheckContext
from vllm_overlay.preflight.flag_values import length_of
from vllm_overlay.preflight.model.attention import PLAIN_CACHES
from vllm_overlay.preflight.model.model import ModelFacts
from vllm_overlay.preflight.model.weights import Weights
from vllm_overlay.sharding.dimensions import number
from vllm_overlay.sharding.families import family_of
from vllm_overlay.sharding.padding import Padding
from vllm_overlay.sharding.stages import PARTITION, Load, best_split, context_share, even_split
from vllm_overlay.utils.sizes import GIB

_NEVER_OURS = 3 * GIB // 2
"""The driver's reserve, the CUDA context and vLLM's margin, at the least."""
_RUNTIME = GIB // 2
"""Activations and workspaces, at the least."""
_SURE_SHARE = 0.95
"""Of the weights' arithmetic. Repacking a quantised weight may drop its zero points."""
_MAX_SPLIT_WORK = 100_000


def read_partition(text: str, stages: int, layers: int) -> tuple[int, ...] | None:
    """VLLM_PP_LAYER_PARTITION's numbers, or None if vLLM will refuse them."""
    counts = [int(word) if re.fullmatch(r"\s*[0-9]{1,9}\s*", word) else -1 for word in text.split(",")]
    return tuple(counts) if len(counts) == stages and min(counts) >= 0 and sum(counts) == layers else None


@dataclass(frozen=True)
class Stages:
    ctx: CheckContext
    model: ModelFacts
    weights: Weights
    memory: tuple[int, ...]
    """Of each stage's smallest card."""

    @classmethod
    def of(cls, ctx: CheckContext) -> "Stages | None":
        """None where the weights or the cards are unknown. Other hosts are taken to be like this one."""
        given, gpus = ctx.arguments, ctx.local.gpus
        if not ctx.model or not gpus or not all(gpu.memory_bytes and gpu.mig_uuids is None for gpu in gpus):
            return None
        weights = ctx.model.weights(ctx.capabilities[0] if ctx.capabilities else 80)
        count, memory = given.pipeline_parallel_size, [gpu.memory_bytes or 0 for gpu in gpus]
        if not weights or count > len(weights.layers) or (given.one_host and len(gpus) < given.local_ranks):
            return None
        if not given.one_host:
            return cls(ctx, ctx.model, weights, (max(memory),) * count)
        stage_of = [at % given.ranks * count // given.ranks for at in range(len(gpus))]
        smallest = (
            min(size for size, at in zip(memory, stage_of, strict=True) if at == stage)
            for stage in range(count)
        )
        return cls(ctx, ctx.model, weights, tuple(smallest))

    @property
    def unequal(self) -> bool:
        return max(self.memory) - min(self.memory) > GIB

    @property
    def length(self) -> int:
        """The context that the command demands. 0 where the server may shorten it."""
        return max(0, length_of(self.ctx.arguments.max_model_len or "auto"))

    @property
    def budget(self) -> list[float]:
        """The most that a rank of each stage may use, offloaded weights included."""
        given = self.ctx.arguments
        share = 1 if given.kv_cache_memory_bytes else given.gpu_memory_utilization or 1
        return [size * share + self._offloaded for size in self.memory]

    @property
    def automatic(self) -> bool:
        """Whether the server splits the layers by memory where the even split would not do."""
        ctx = self.ctx
        free = PARTITION not in ctx.environ and ctx.arguments.one_host and ctx.will_use(len(ctx.local.gpus))
        return free and ctx.reshapes and self.unequal and family_of(self.model.config) is not None

    @cached_property
    def even(self) -> tuple[int, ...]:
        return even_split(len(self.weights.layers), len(self.memory))

    @cached_property
    def best(self) -> tuple[int, ...] | None:
        """The split that holds the longest context."""
        if len(self.memory) * len(self.weights.layers) ** 2 > _MAX_SPLIT_WORK:
            return None
        load = self._load(self.length or self.model.shapes.context or 1)
        return best_split(self._room, load, number(self.model.text, "full_attention_interval") or 1)

    @cached_property
    def split(self) -> tuple[int, ...]:
        """The split by which to judge whether the server can start."""
        given = read_partition(
            self.ctx.environ.get(PARTITION, ""), len(self.memory), len(self.weights.layers)
        )
        return given or (self.best if self.automatic else None) or self.even

    @property
    def hopeless(self) -> bool:
        """Whether the weights exceed the budget, with no overhead, and no head: a pooling model drops it."""
        room = [int(each / _SURE_SHARE) for each in self.budget]
        return context_share(room, replace(self._load(0), last=0), self.split) < 0

    def holds(self, length: int, split: tuple[int, ...] | None = None) -> bool:
        """Whether there may be room for the weights and this many tokens, beside the least overhead."""
        return context_share(self._room, self._load(length), split or self.split) >= 1

    @property
    def _offloaded(self) -> float:
        return min(max(0, self.ctx.arguments.cpu_offload_gb), 1 << 20) * GIB

    @property
    def _room(self) -> list[int]:
        free = (size - _NEVER_OURS + self._offloaded for size in self.memory)
        return [int(min(pair)) - _RUNTIME for pair in zip(free, self.budget, strict=True)]

    def _load(self, length: int) -> Load:
        given, cache, padding = self.ctx.arguments, self.model.cache, self.ctx.padding
        value_bytes = 2 if cache in PLAIN_CACHES else 1 if cache.startswith(("fp8", "int8")) else 0.375
        tokens = (
            min(length, 1 << 40) / given.decode_context_parallel_size / given.prefill_context_parallel_size
        )
        replicas = given.data_parallel_size * given.prefill_context_parallel_size
        load = self.weights.load(given.tensor_parallel_size, replicas, tokens * value_bytes)
        if len(self.memory) == 1 and self.weights.tied:
            load = replace(load, last=0)
        return (
            replace(load, every=padding.added_bytes // len(self.memory))
            if isinstance(padding, Padding)
            else load
        )
