"""Where no layout fits: by how much, and what would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_overlay.fit import budget
from vllm_overlay.fit.layouts import rough, scoring
from vllm_overlay.fit.layouts.answer import Shortfall
from vllm_overlay.fit.layouts.candidates import FAILURES, Build, Candidate, with_few_sequences
from vllm_overlay.fit.layouts.spec import SearchSpec
from vllm_overlay.fit.sizes import Sizes
from vllm_overlay.preflight.wording import assignment
from vllm_overlay.utils.sizes import GIB, cdiv, size_text

_FORMATS = (("An FP8 or int8", 8.1), ("A 4-bit (AWQ, GPTQ)", 4.2))
"""With the bits of a weight, its scales included."""


def shortfall(spec: SearchSpec, candidates: Sequence[Candidate], build: Build) -> Shortfall:
    nearest = min(candidates, key=lambda each: _over(with_few_sequences(each.plain), each))
    gpu = spec.target.context.machine.gpus[nearest.positions[0]]
    try:
        sizes = with_few_sequences(build(nearest.shape.flags, nearest.split, gpu))
    except FAILURES:
        sizes = with_few_sequences(nearest.plain)
    remedies = [*_shorter(sizes, nearest), *_formats(candidates), *_offloading(spec, sizes, nearest)]
    return Shortfall(str(nearest.shape), scoring.least_context(sizes), _over(sizes, nearest), remedies)


def _over(sizes: Sizes, candidate: Candidate) -> int:
    """The bytes by which the least context overflows the GPUs."""
    least = replace(sizes, length=scoring.least_context(sizes), length_source="user")
    gpus = budget.fit(least, candidate.hardware).gpus
    spare = (gpu.budget_bytes - gpu.fixed_bytes - gpu.kv_bytes_needed for gpu in gpus)
    return sum(max(0, sizes.stage_of(rank).block_bytes - left) for rank, left in enumerate(spare))


def _shorter(sizes: Sizes, nearest: Candidate) -> Iterator[str]:
    fit = budget.fit(sizes, nearest.hardware)
    if sizes.length_source == "user" and 0 < fit.longest < sizes.length:
        yield f"A shorter context: about {fit.longest:,} tokens fit at {nearest.shape}."
    if fit.longest and fit.lacks_blocks:
        yield f"A --max-num-seqs below the cache's {fit.most_sequences} Mamba blocks."


def _formats(candidates: Sequence[Candidate]) -> Iterator[str]:
    """Each narrower format of the weights that fits, or failing that how near the narrowest comes."""
    whole = min(candidates, key=lambda each: each.shape.width).plain
    works = [stage.work for stage in whole.stages]
    parameters = sum(work.dense_parameters + work.expert_parameters for work in works)
    bits = 8 * sum(work.dense_bytes + work.expert_bytes for work in works) / max(1, parameters)
    if parameters and _FORMATS[-1][1] > bits * 0.85:
        yield f"No other quantisation: these weights take {bits:.1f} bits each already."
    for name, narrower in _FORMATS:
        if not parameters or narrower > bits * 0.85:
            continue
        trials = [
            (rough.with_weights_scaled(with_few_sequences(each.plain), narrower / bits), each)
            for each in candidates
        ]
        sizes, best = max(trials, key=lambda trial: budget.fit(trial[0], trial[1].hardware).longest)
        longest = min(sizes.length, budget.fit(sizes, best.hardware).longest)
        if longest >= scoring.least_context(sizes):
            yield f"{name} checkpoint of this model: about {longest:,} tokens at {best.shape}."
        elif narrower == _FORMATS[-1][1]:
            over = min(_over(*trial) for trial in trials)
            yield f"Not a 4-bit checkpoint by itself: that is about {cdiv(over, GIB)} GiB over."


def _offloading(spec: SearchSpec, sizes: Sizes, nearest: Candidate) -> Iterator[str]:
    if "cpu_offload_gb" in spec.given or any(card.shares_host for card in nearest.hardware.cards):
        return
    wanted = scoring.wanted_context(sizes, "throughput")
    for size in range(1, cdiv(max(sum(stage.offloadable) for stage in sizes.stages), GIB) + 1):
        fit = budget.fit(replace(sizes, offload_limit=size * GIB), nearest.hardware)
        if min(gpu.max_model_len_that_fits for gpu in fit.gpus) >= wanted:
            flags = {**nearest.shape.flags, "max_num_seqs": sizes.batch_sequences, "cpu_offload_gb": size}
            need = f"{size_text(cdiv(fit.host.bytes_needed, GIB) * GIB)} of host memory"
            lack = "" if fit.host.fits else ", which this host lacks"
            arguments, variables = spec.command(flags, nearest.positions, nearest.split)
            added = [assignment(*each) for each in variables.items()] + arguments[len(spec.arguments) :]
            yield f"{' '.join(added)}, for {wanted:,} tokens. It is much slower, and takes {need}{lack}."
            return
