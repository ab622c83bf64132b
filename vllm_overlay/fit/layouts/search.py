"""Has vLLM build the layouts that weighed best, and keeps those that fit and that `doctor` passes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from vllm_overlay.fit import budget
from vllm_overlay.fit.advice import Flags, spelt
from vllm_overlay.fit.layouts import scoring, speed
from vllm_overlay.fit.layouts.answer import Answer, Layout, Win
from vllm_overlay.fit.layouts.candidates import FAILURES, Build, Candidate, Weigher, in_order
from vllm_overlay.fit.layouts.shortfall import shortfall
from vllm_overlay.fit.layouts.spec import SearchSpec
from vllm_overlay.fit.report import Refusal
from vllm_overlay.fit.sizes import Sizes
from vllm_overlay.preflight.finding import Finding

SHOWN = 4
_MOST_BUILT = 8
_WORTH_SAYING = 1.1


def search(
    spec: SearchSpec,
    weigher: Weigher,
    build: Build,
    say: Callable[[str], object],
    baselines: Sequence[Layout],
) -> Answer:
    """The weigher's best layouts that beat `baselines`. Raises vLLM's objection if it takes none."""
    candidates = list(weigher.candidates())
    if not candidates:
        if weigher.failures:
            raise weigher.failures[0]
        return Answer()
    answer = Answer(candidates[0].plain.architecture, weighed=len(candidates))
    scores = [baseline.score for baseline in baselines]
    passed: list[Candidate] = []
    stopped: list[tuple[Candidate, Finding]] = []
    failures: list[Exception] = []
    builds = 0
    for candidate in in_order(candidates):
        beaten = sum(score > candidate.score for score in scores) >= SHOWN
        if beaten or len(passed) == SHOWN or builds == _MOST_BUILT:
            continue
        if not (error := _objection(spec, candidate)):
            say(f"Sizing {candidate.shape} in full")
            builds += 1
            try:
                candidate = _built(spec, candidate, build)
            except FAILURES as failure:
                failures.append(failure)
                continue
            error = _objection(spec, candidate) if candidate.score else None
        if error:
            stopped.append((candidate, error))
        elif candidate.score:
            passed.append(candidate)
            scores.append(candidate.score)
    if passed:
        passed.sort(key=lambda each: -each.score)
        first, *others = (_layout(spec, each) for each in passed)
        if first.score == max(scores):
            first = _explained(spec, passed[0], first, build)
        if stopped and stopped[0][0].score > first.score:
            first.notes.append(f"{_stopped(*stopped[0])} Fix: {stopped[0][1].fix}")
        return replace(answer, layouts=(first, *others))
    if baselines:
        return answer
    if stopped:
        return replace(answer, refusal=Refusal(_stopped(*stopped[0]), stopped[0][1].fix))
    if failures and len(failures) == builds:
        raise failures[0]
    return replace(answer, shortfall=shortfall(spec, candidates, build))


def _objection(spec: SearchSpec, candidate: Candidate) -> Finding | None:
    layout = _layout(spec, candidate)
    return next(iter(spec.errors(layout.arguments, layout.variables)), None)


def _stopped(candidate: Candidate, error: Finding) -> str:
    return f"{candidate.shape} weighs best, but `doctor` finds {error.id}: {error.evidence}"


def _sized(spec: SearchSpec, candidate: Candidate, build: Build, flags: Flags) -> Sizes:
    return build(flags, candidate.split, spec.target.context.machine.gpus[candidate.positions[0]])


def _built(spec: SearchSpec, candidate: Candidate, build: Build) -> Candidate:
    sizes = _sized(spec, candidate, build, candidate.flags)
    scored = scoring.with_best_sequences(sizes, candidate.hardware, candidate.wiring, spec.aim)
    return replace(candidate, scored=scored)


def _sequences(spec: SearchSpec, candidate: Candidate) -> Flags:
    sizes = candidate.scored.sizes
    return (
        {"max_num_seqs": sizes.batch_sequences}
        if sizes.sequences_set and "max_num_seqs" not in spec.given
        else {}
    )


def _layout(spec: SearchSpec, candidate: Candidate) -> Layout:
    scored, machine = candidate.scored, spec.target.context.machine
    flags = {**candidate.shape.flags, **_sequences(spec, candidate), **candidate.flags}
    if scored.length < scored.sizes.length:  # vLLM's own measurement then decides, not the estimate.
        flags["max_model_len"] = "auto"
    arguments, variables = spec.command(flags, candidate.positions, candidate.split)
    gpus = [machine.gpus[at] for at in candidate.positions]
    rated = all(speed.rating(gpu).known for gpu in gpus)
    return Layout(
        name=str(candidate.shape),
        arguments=arguments,
        variables=variables,
        gpus=[gpu.index for gpu in gpus],
        max_model_len=scored.length,
        requests_at_once=scored.requests,
        tokens_a_second=_rounded(scored.alone) if rated else None,
        total_tokens_a_second=_rounded(scored.together) if rated else None,
        added=spelt(
            {
                name: value
                for name, value in flags.items()
                if name not in {*candidate.shape.flags, "max_model_len"}
            }
        ),
        wins=[],
        further=[],
        notes=list(scored.sizes.notes),
        plain=None,
        score=candidate.score,
    )


def _rounded(estimate: float) -> float:
    return float(f"{estimate:.2g}")


def _explained(spec: SearchSpec, best: Candidate, layout: Layout, build: Build) -> Layout:
    """Adds what each added flag gains, and what the flags that were not taken would."""
    sequences = _sequences(spec, best)

    @functools.cache
    def sized(taken: int, more: int | None = None) -> Sizes:
        chosen = (*best.taken[:taken], *([] if more is None else [best.options[more]]))
        return _sized(spec, best, build, {**best.shape.flags, **{each.name: each.value for each in chosen}})

    def win(flags: Flags, cost: str, sizes: Sizes, fewer: bool = True) -> Win:
        sizes = sizes.with_sequences(best.scored.sizes.batch_sequences) if fewer and sequences else sizes
        fit = budget.fit(sizes, best.hardware)
        length = min(fit.longest, sizes.length)
        requests = scoring.requests_at_once(sizes, fit, scoring.workload_for(length).tokens) if length else 0
        return Win(spelt(flags), cost, length, int(requests) * sizes.replicas)

    def wins() -> Iterator[Win]:
        if sequences:
            each = " on each replica" * (best.shape.replicas > 1)
            yield win(sequences, f"at most {sequences['max_num_seqs']} requests at a time{each}", sized(0))
        for count, saving in enumerate(best.taken, 1):
            yield win(saving.flags, saving.cost, sized(count))

    def further() -> Iterator[Win]:
        for at, saving in enumerate(best.options):
            if saving in best.taken or not gains(win({}, "", saving.roughly(best.scored.sizes))):
                continue
            try:
                found = win(saving.flags, saving.cost, sized(len(best.taken), at))
            except FAILURES:
                continue
            if gains(found):
                yield found

    def gains(found: Win) -> bool:
        more = spec.aim == "throughput" and found.requests_at_once > layout.requests_at_once * _WORTH_SAYING
        return more or found.max_model_len > layout.max_model_len * _WORTH_SAYING

    plain = win({}, "", sized(0), fewer=False) if sequences or best.taken else None
    return replace(layout, wins=list(wins()), further=list(further()), plain=plain)
