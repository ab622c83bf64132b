"""Answers `vllm-overlay fit`, after `absent_gpu.enter` and inside `child.in_child`."""

import functools
import os
from dataclasses import replace
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.fit import advice, budget, unlike_cards
from vllm_overlay.fit.report import Refusal, Report
from vllm_overlay.fit.sizes import Refused, Sizes, UnknownModel
from vllm_overlay.fit.sizing import layer_split, measure, refusals
from vllm_overlay.fit.sizing.model import ModelSizer
from vllm_overlay.fit.target import Target, label_of
from vllm_overlay.sharding.stages import PARTITION


def report(arguments: list[str], target: Target, scratch: Path) -> Report:
    """Sizes the model and works out its fit. `arguments` are those of `vllm serve`."""
    model = ModelSizer.read(arguments, scratch)
    checkpoint = model.checkpoint_bytes()
    blank = Report(model.architecture, checkpoint_bytes=checkpoint, notes=model.notes)
    try:
        built = model.size({})
        if found := layer_split.by_memory(model.args, built, target.hardware(), target.context):
            split, built = found
            os.environ[PARTITION] = split.variables[PARTITION]  # For the changes that are tried.
            blank = replace(blank, notes=(*blank.notes, str(split)))
        return _with_fit(blank, model, built, target)
    except (UnknownModel, Refused, OverlayError) as error:
        if isinstance(error, Refused):
            blank = replace(blank, refusal=refusals.explain(model.args, str(error)))
        if sizes := model.size_by_headers(checkpoint):
            note = f"The weights' size is from their headers alone, as vLLM may not load them: {error}"
            return _with_fit(blank, model, replace(sizes, notes=(note, *sizes.notes), kernels=()), target)
        if isinstance(error, OverlayError):
            if "must be divisible" in str(error):
                fix = refusals.explain(model.args, str(error)).fix
                raise OverlayError(" ".join([f"{error} Fix: {fix}", *refusals.without_patches()])) from None
            raise
        return blank if blank.refusal else replace(blank, notes=(str(error), *blank.notes))


def _with_fit(blank: Report, model: ModelSizer, sizes: Sizes, target: Target) -> Report:
    hardware, resize = target.hardware(), functools.partial(measure.resized, model.args)
    fit, ranks = budget.fit(sizes, hardware), max(1, target.context.arguments.local_ranks)
    used = target.gpus[:ranks]
    refusal = blank.refusal or unlike_cards.misled_by_the_first(used, sizes.kernels)
    if hardware.complete and len(used) < ranks:
        fewer = target.context.arguments.flags_to_use_only(len(used))
        refusal = refusal or Refusal(f"these flags take {ranks} GPUs, and there are {len(used)}.", fewer)
    changes = () if refusal else advice.advise(sizes, hardware, resize)
    costly = all("offload" in change.flags or "parallel" in change.flags for change in changes)
    stuck = costly and not refusal and fit.longest < fit.length
    notes = [*blank.notes, *sizes.notes, *target.notes]
    told = any("CUDA_DEVICE_ORDER" in note for note in notes)
    if not (target.context.numbering_is_sure or target.only_a_size or told):
        notes.append("The ranks take the cards in this order only under CUDA_DEVICE_ORDER=PCI_BUS_ID.")
    return replace(
        blank,
        architecture=sizes.architecture,
        fit=fit,
        refusal=refusal,
        shortens=sizes.length_source == "model",
        changes=changes,
        longer=advice.lengthen(sizes, hardware, resize) if stuck else (),
        kernels=sizes.kernels,
        labels=() if target.only_a_size else tuple(map(label_of, target.gpus)),
        notes=tuple(notes),
    )
