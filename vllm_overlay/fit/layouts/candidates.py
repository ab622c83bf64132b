"""Weighs every layout roughly, from one build of the model for each tensor-parallel size."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from vllm_overlay.errors import OverlayError
from vllm_overlay.fit.advice import Flags
from vllm_overlay.fit.layouts import rough, scoring
from vllm_overlay.fit.layouts.placement import placements
from vllm_overlay.fit.layouts.savings import Saving, combinations, savings
from vllm_overlay.fit.layouts.shapes import Shape, shapes
from vllm_overlay.fit.layouts.spec import SearchSpec
from vllm_overlay.fit.layouts.speed import Wiring
from vllm_overlay.fit.sizes import Hardware, Refused, Sizes, UnknownModel
from vllm_overlay.fit.unlike_cards import capability
from vllm_overlay.machine.model import Gpu
from vllm_overlay.sharding.stages import even_split
from vllm_overlay.utils.sizes import GIB

Build = Callable[[Flags, Sequence[int] | None, Gpu], Sizes]
"""Has vLLM size the model with these flags and these layers on each stage, as for this first GPU."""
FAILURES = (Refused, UnknownModel, OverlayError)
_FEW_SEQUENCES = 4
_A_GPU = 0.995
"""Of two layouts that are as good, the one on fewer GPUs goes first."""


@dataclass(frozen=True)
class Candidate:
    shape: Shape
    positions: tuple[int, ...]
    split: tuple[int, ...] | None
    """None for vLLM's even split."""
    hardware: Hardware
    wiring: Wiring
    plain: Sizes
    options: tuple[Saving, ...]
    taken: tuple[Saving, ...]
    scored: scoring.Scored

    @property
    def score(self) -> float:
        return self.scored.score * math.prod(each.worth for each in self.taken) * _A_GPU**self.shape.gpus

    @property
    def flags(self) -> Flags:
        return {**self.shape.flags, **{each.name: each.value for each in self.taken}}


class Weigher:
    """Weighs the layouts whose first GPU has one compute capability, since vLLM is imported for that."""

    def __init__(self, spec: SearchSpec, lead: tuple[int, int], has_experts: bool, build: Build) -> None:
        self._spec, self._lead, self._has_experts, self._build = spec, lead, has_experts, build
        self._machine = spec.target.context.machine
        self._wholes: dict[object, Sizes | None] = {}
        self._first: tuple[Flags, Gpu, Sizes] | None = None
        self.failures: list[Exception] = []

    def candidates(self) -> Iterator[Candidate]:
        """The best placement of each shape that vLLM accepts, whether or not it fits."""
        spec = self._spec
        pool = [at for at in spec.pool if capability(self._machine.gpus[at]) >= self._lead]
        for shape in shapes(len(pool), spec.fixed, self._has_experts):
            if self._hopeless(shape, pool):
                continue
            fixed_order = "device_ids" in spec.given
            orders = [tuple(pool[: shape.gpus])] if fixed_order else placements(self._machine, pool, shape)
            ours = [order for order in orders if capability(self._machine.gpus[order[0]]) == self._lead]
            if found := [each for order in ours if (each := self._weighed(shape, order))]:
                yield max(found, key=lambda each: each.score)

    def _hopeless(self, shape: Shape, pool: list[int]) -> bool:
        """Whether it leaves cards out that the weights alone would need."""
        if self._first is None or shape.gpus == len(pool):
            return False
        sizes = self._first[2]
        if sizes.offload_limit or sizes.stages[0].prefetched_bytes:
            return False
        count = shape.gpus if self._has_experts else shape.gpus // shape.replicas
        largest = sorted(self._machine.gpus[at].memory_bytes or 0 for at in pool)[-count:]
        free = not {"tensor", "stages", "replicas"} & self._spec.fixed.keys()
        return free and sum(sizes.stages[0].layer_bytes) * sizes.tensor_parallel * 0.8 > sum(largest)

    def _whole(self, shape: Shape, gpu: Gpu) -> Sizes | None:
        """The model as one stage. A dense model's replicas are alike, so one is built."""
        flags = {
            **shape.flags,
            "pipeline_parallel_size": 1,
            "data_parallel_size": shape.replicas if self._has_experts else 1,
        }
        key = (repr(sorted(flags.items())), batch_tier(gpu))
        if key not in self._wholes:
            try:
                self._wholes[key] = sizes = self._build(flags, None, gpu)
                self._first = self._first or (flags, gpu, sizes)
            except FAILURES as error:
                self._wholes[key] = None
                self.failures.append(error)
        whole = self._wholes[key]
        if not (whole and self._first):
            return None
        return replace(whole, replicas=shape.replicas, graphs_for=self._first[2].graphs_for)

    @functools.cached_property
    def _fp8(self) -> Callable[[Sizes], Sizes] | None:
        """What an FP8 cache does to the sizes, if vLLM has one for this model on this card."""
        assert self._first
        flags, gpu, plain = self._first
        if "kv_cache_dtype" in self._spec.given or plain.quantized_cache or not plain.stages[0].block_bytes:
            return None
        try:
            halved = self._build({**flags, "kv_cache_dtype": "fp8"}, None, gpu)
        except FAILURES:
            return None
        return functools.partial(rough.with_cache_like, plain=plain, other=halved)

    def _weighed(self, shape: Shape, positions: tuple[int, ...]) -> Candidate | None:
        spec, aim = self._spec, self._spec.aim
        whole = self._whole(shape, self._machine.gpus[positions[0]])
        layers = len(whole.stages[0].layer_bytes) if whole else 0
        if not whole or (shape.stages > 1 and shape.stages * whole.layer_period > layers):
            return None
        hardware = spec.target.hardware(positions)
        split = spec.split if spec.split and sum(spec.split) == layers else None
        split = split or rough.split_for(with_few_sequences(whole), shape.stages, hardware, whole.length)
        plain = rough.in_stages(whole, split)
        wiring = Wiring.of(self._machine, positions, plain, spec.timings)
        options = tuple(savings(plain, spec.given, self._fp8))
        # On unlike cards even the even split is spelt out, or the server might choose another.
        unlike = shape.stages > 1 and len({card.memory_bytes for card in hardware.cards}) > 1
        own = spec.split or (split if unlike or split != even_split(layers, shape.stages) else None)
        blank = Candidate(shape, positions, own, hardware, wiring, plain, options, (), scoring.Scored(plain))

        def tried(taken: tuple[Saving, ...], sequences: Callable[[Sizes], scoring.Scored]) -> Candidate:
            sizes = functools.reduce(lambda sizes, each: each.roughly(sizes), taken, plain)
            return replace(blank, taken=taken, scored=sequences(sizes))

        def tuned(sizes: Sizes) -> scoring.Scored:
            return scoring.with_best_sequences(sizes, hardware, wiring, aim)

        def few(sizes: Sizes) -> scoring.Scored:
            return scoring.score(with_few_sequences(sizes), hardware, wiring, aim)

        # For throughput the count of sequences is the point. Otherwise a few stand for the best count.
        trials = (
            tried(taken, tuned if aim == "throughput" else few) for taken in combinations(list(options))
        )
        return tried(max(trials, key=lambda each: each.score).taken, tuned)


def batch_tier(gpu: Gpu) -> object:
    """Equal for cards on which vLLM's batch sizes are sure to be. From 70 GiB it goes by size and name."""
    return (gpu.name, gpu.memory_bytes) if (gpu.memory_bytes or 0) >= 70 * GIB else None


def with_few_sequences(sizes: Sizes) -> Sizes:
    return sizes if sizes.sequences_set else sizes.with_sequences(min(_FEW_SEQUENCES, sizes.batch_sequences))


def in_order(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that fit, best first. One that another beats in every way goes to the back."""
    fitting = sorted((each for each in candidates if each.score), key=lambda each: -each.score)

    def merits(each: Candidate) -> tuple[float, ...]:
        return each.scored.length, each.scored.alone, each.scored.together, -each.shape.gpus, -len(each.taken)

    def beaten(at: int) -> bool:
        own = merits(fitting[at])
        return any(all(map(lambda a, b: a >= b, merits(better), own)) for better in fitting[:at])

    return [fitting[at] for at in sorted(range(len(fitting)), key=beaten)]
