"""Whether the model's shapes divide among the ranks, or can be padded until they do."""

from collections.abc import Iterator

from vllm_overlay.preflight import layouts
from vllm_overlay.preflight.change import Advice, Change, Offer, flag, variable
from vllm_overlay.preflight.context import CheckContext
from vllm_overlay.preflight.finding import Finding, error_if
from vllm_overlay.preflight.model.model import ModelFacts
from vllm_overlay.preflight.model.shapes import Layout
from vllm_overlay.preflight.stages import read_partition
from vllm_overlay.preflight.wording import assignment, listed
from vllm_overlay.sharding.dimensions import read_dimensions
from vllm_overlay.sharding.families import family_of
from vllm_overlay.sharding.padding import Padding, Refusal
from vllm_overlay.sharding.stages import PARTITION

_ID = "model-does-not-split"
_PADDING = "VLLM_OVERLAY_PADDING"


def shapes(ctx: CheckContext) -> Iterator[Finding]:
    if ctx.model:
        for check in (_tensor_split, _pipeline_split, _other_splits):
            yield from check(ctx, ctx.model)


def _tensor_split(ctx: CheckContext, model: ModelFacts) -> Iterator[Finding]:
    given, padding = ctx.arguments, ctx.padding
    size, layout = given.tensor_parallel_size, Layout.of(given)
    family = family_of(model.config)
    if isinstance(padding, Padding) and ctx.reshapes:
        evidence = f"At -tp {size} the model does not divide, so the server pads it with zeros: {padding}"
        yield Finding("model-padded", "info", evidence, "Nothing to do.")
        return
    loosest = layout._replace(expert_parallel=True, whole_encoder=True)
    sizes = [
        other for other in range(1, min(max(size, 8), 256) + 1) if not model.shapes.misfits(other, loosest)
    ]
    advice: list[Advice] = []
    if isinstance(padding, Padding):
        certain = model.sure
        evidence = f"At -tp {size} the model needs padding, and {_PADDING} is off."
        advice.append(Offer("Let the server pad it:", [variable(_PADDING, None)]))
    elif isinstance(padding, Refusal) and family:
        certain, evidence, sizes = model.sure, padding.reason, list(padding.sizes)
    elif size > 1 and family and read_dimensions(model.config, family):
        return  # `sharding` knows this family's cuts better.
    elif misfits := model.shapes.misfits(size, layout):
        certain = model.sure and any(misfit.certain for misfit in misfits)
        parts = listed(part.what for part in misfits)
        evidence = f"At -tp {size}, the ranks cannot evenly share the model's {parts}."
        evidence += (
            " The server cannot pad this family."
            if certain
            else " vLLM may refuse it as it builds the model."
        )
    else:
        return
    # Flags that keep the size come first. Then pipeline stages take over the GPUs.
    ranks = size * given.pipeline_parallel_size
    changes = [
        change
        for other in [size, *reversed(sizes)]
        if other <= size and ranks % other == 0
        for change in layouts.resized(ctx, other, ranks // other)
    ]
    yield Finding.advising(
        _ID,
        error_if(certain),
        evidence,
        f"Tensor-parallel sizes {listed(sizes)} work." * (size not in sizes and bool(sizes)),
        Offer("To use as many GPUs:", changes, "No layout on as many GPUs is known to start."),
        *advice,
    )


def _other_splits(ctx: CheckContext, model: ModelFacts) -> Iterator[Finding]:
    given, shapes = ctx.arguments, model.shapes
    if given.enable_expert_parallel and shapes.dense:
        evidence = "--enable-expert-parallel needs experts, and the model has none."
        yield Finding.advising(_ID, error_if(model.sure), evidence, flag("--no-enable-expert-parallel"))
    size, dcp_size = given.tensor_parallel_size, given.decode_context_parallel_size
    if dcp_size > 1 and size % dcp_size == 0 and given.prefill_context_parallel_size == 1:
        sizes = shapes.decode_context_sizes(size)
        if dcp_size not in sizes:
            smaller = [flag("--decode-context-parallel-size", count) for count in sizes if count < dcp_size]
            yield Finding.advising(
                _ID,
                error_if(model.sure and shapes.plain),
                f"With {shapes.heads} attention heads and {shapes.kv_heads} KV heads on {size} ranks, "
                f"the decode-context size can be {listed(sizes, 'or')}, and not {dcp_size}.",
                Offer("", smaller[::-1], "Give one of those, with a shorter --max-model-len."),
            )


def _pipeline_split(ctx: CheckContext, model: ModelFacts) -> Iterator[Finding]:
    stages, given = ctx.arguments.pipeline_parallel_size, ctx.environ.get(PARTITION)
    layers = model.shapes.layers
    if stages == 1 or not layers:
        return
    if given is None and stages > layers:
        changes = [*layouts.over(ctx, ctx.arguments.local_ranks), flag("--pipeline-parallel-size", layers)]
        evidence = f"The model has {layers} layers for {stages} pipeline stages."
        yield Finding.advising(_ID, "warning", evidence, Offer("", changes, "Give fewer stages."))
    elif given is not None and not read_partition(given, stages, layers):
        changes = [layouts.with_partition(ctx, Change()), variable(PARTITION, None)]
        yield Finding.advising(
            _ID,
            error_if(model.sure and (model.shapes.plain or given.count(",") + 1 != stages)),
            f"{assignment(PARTITION, given[:200])} should be {stages} numbers "
            f"that add up to the model's {layers} layers.",
            Offer("", changes, "Correct it."),
        )
