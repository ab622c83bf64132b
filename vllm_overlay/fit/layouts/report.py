"""The suggestion, as text and as JSON."""

from dataclasses import asdict
from itertools import groupby
from typing import Any

from vllm_overlay.fit.layouts.answer import Answer, Layout, Shortfall, Win
from vllm_overlay.fit.layouts.commands import FORMS
from vllm_overlay.fit.layouts.scoring import workload_for
from vllm_overlay.fit.layouts.spec import SearchSpec
from vllm_overlay.fit.report import gib, printable
from vllm_overlay.fit.target import label_of

_AIMS = {
    "latency": "the fastest answer",
    "throughput": "the most tokens a second",
    "context": "the longest context",
}


def as_json(spec: SearchSpec, answer: Answer) -> dict[str, Any]:
    layouts = [asdict(layout) for layout in answer.layouts]
    return {
        "architecture": answer.architecture,
        "aim": spec.aim,
        "layouts": [{key: each[key] for key in each if key not in ("plain", "score")} for each in layouts],
        "layouts_weighed": answer.weighed,
        "shortfall": answer.shortfall and asdict(answer.shortfall),
        "refusal": answer.refusal and asdict(answer.refusal),
        "notes": list(answer.notes),
    }


def as_text(spec: SearchSpec, answer: Answer, form: str) -> str:
    labels = [(label, len(list(alike))) for label, alike in groupby(map(label_of, spec.target.gpus))]
    cards = ", ".join(f"{count}x {label}" if count > 1 else label for label, count in labels)
    title, notes = f"{answer.architecture or 'This model'} on {cards}", list(answer.notes)
    if answer.layouts:
        best = answer.layouts[0]
        command = FORMS[form](best, len(spec.target.context.machine.gpus))
        parts = [f"{title}, for {_AIMS[spec.aim]}:", command, _wins(best), _table(answer.layouts)]
        notes = [*best.notes, *notes]
    elif answer.shortfall:
        parts = [title, _shortfall(answer.shortfall)]
    elif answer.refusal:
        parts = [title, f"It will not start: {answer.refusal.reason}\n  fix: {answer.refusal.fix}"]
    else:
        parts = [title, "No layout can be suggested: this model cannot be sized."]
    return printable(
        "\n\n".join(filter(None, [*parts, "\n".join(f"Note: {n}" for n in dict.fromkeys(notes))]))
    )


def _wins(best: Layout) -> str:
    def row(label: str, win: Win) -> list[str]:
        return [f"  {label}", f"{win.max_model_len:,} tokens", f"{win.requests_at_once} at once", win.cost]

    lines = []
    if best.plain:
        rows = [row("without them", best.plain), *(row(f"+ {win.flags}", win) for win in best.wins)]
        lines += ["What the added flags gain, and cost:", *_columns(rows, "<>><")]
    if best.further:
        lines += [
            "For more room, also one of:",
            *_columns([row(win.flags, win) for win in best.further], "<>><"),
        ]
    return "\n".join(lines)


def _table(layouts: tuple[Layout, ...]) -> str:
    rated = all(layout.tokens_a_second for layout in layouts)
    rows = [["  layout", "GPUs", "context", "at once", *["tokens/s", "in all"] * rated, "with"]]
    for layout in layouts:
        speeds = [f"{each or 0:,.0f}" for each in (layout.tokens_a_second, layout.total_tokens_a_second)]
        gpus, length = ",".join(map(str, layout.gpus)), f"{layout.max_model_len:,}"
        split = layout.variables.get("VLLM_PP_LAYER_PARTITION")
        extras = " ".join(filter(None, [split and f"layers {split}", layout.added]))
        rows.append([f"  {layout.name}", gpus, length, str(layout.requests_at_once), *speeds * rated, extras])
    tokens = workload_for(layouts[0].max_model_len).tokens
    speeds_are = (
        "Speeds are estimates, for one request and for all." if rated else "A card's speed is unknown."
    )
    legend = f"{speeds_are} At once: requests of {tokens:,} tokens."
    return "\n".join(
        [
            "The best layouts, counting what their flags cost:",
            *_columns(rows, "<<>>" + ">>" * rated + "<"),
            legend,
        ]
    )


def _shortfall(shortfall: Shortfall) -> str:
    over = (
        f" is {gib(shortfall.bytes_over)} over, on all its GPUs together,"
        if shortfall.bytes_over
        else " fails"
    )
    lines = [f"Nothing fits. The nearest, {shortfall.layout},{over} at {shortfall.tokens:,} tokens."]
    if shortfall.remedies:
        lines += ["Your options:", *(f"  {remedy}" for remedy in shortfall.remedies)]
    return "\n".join(lines)


def _columns(rows: list[list[str]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, sides, widths, strict=True) for row in rows)
    return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in cells]
