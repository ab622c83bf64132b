"""Answers `vllm-overlay suggest`, after `absent_gpu.enter` and inside `child.in_child`."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

from vllm_overlay.fit.advice import Flags
from vllm_overlay.fit.child import in_child
from vllm_overlay.fit.layouts import search
from vllm_overlay.fit.layouts.answer import Answer, Layout, merged
from vllm_overlay.fit.layouts.candidates import Weigher, batch_tier
from vllm_overlay.fit.layouts.spec import SearchSpec
from vllm_overlay.fit.sizes import Refused, Sizes, UnknownModel
from vllm_overlay.fit.sizing import absent_gpu, refusals
from vllm_overlay.fit.sizing.model import ModelSizer
from vllm_overlay.fit.unlike_cards import capability
from vllm_overlay.machine.model import Gpu
from vllm_overlay.sharding.stages import PARTITION

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_DEFAULTS = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "data_parallel_size": 1}


def answer(spec: SearchSpec, scratch: Path, say: Callable[[str], object], seconds: int) -> Answer:
    """Searches once for each generation of card that can go first, since vLLM remembers what it chose."""
    model, gpus = ModelSizer.read(list(spec.arguments), scratch), spec.target.context.machine.gpus
    leads = sorted({capability(gpus[at]): gpus[at] for at in reversed(spec.pool)}.items())
    found = Answer()
    for _, lead in leads:
        search_lead = functools.partial(_for_lead, spec, model, lead, say, found.layouts)
        found = merged([found, in_child(search_lead, seconds)], search.SHOWN)
    unpadded = refusals.without_patches() if len(spec.pool) > 1 else []
    notes = (*model.notes, *spec.target.notes, *unpadded, *(() if found.layouts else found.notes))
    return replace(found, architecture=found.architecture or model.architecture, notes=notes)


def _for_lead(
    spec: SearchSpec, model: ModelSizer, lead: Gpu, say: Callable[[str], object], baselines: Sequence[Layout]
) -> Answer:
    built: dict[object, Sizes] = {}

    def build(flags: Flags, split: Sequence[int] | None, first: Gpu) -> Sizes:
        flags = {**_DEFAULTS, **flags}
        key = (repr(sorted(flags.items())), split and tuple(split), batch_tier(first))
        if key not in built:
            absent_gpu.describe(first)
            with mock.patch.dict(os.environ, {PARTITION: ",".join(map(str, split))} if split else {}):
                built[key] = model.size(flags)
        return built[key]

    say(f"Weighing the layouts that start with {lead.name}")
    absent_gpu.describe(lead)
    try:
        weigher = Weigher(spec, capability(lead), _has_experts(model.values), build)
        return search.search(spec, weigher, build, say, baselines)
    except Refused as error:
        return Answer(refusal=refusals.explain(model.args, str(error)))
    except UnknownModel as error:
        return Answer(notes=(str(error),))


def _has_experts(values: object) -> bool:
    if not isinstance(values, dict):
        return False
    return any(values.get(name) for name in _EXPERT_COUNTS) or any(map(_has_experts, values.values()))
