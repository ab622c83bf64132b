"""Turns the trials of `bench --serve` into its JSON. A figure that was not measured is null."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm_overlay.bench import sides
from vllm_overlay.bench.serving import Servers
from vllm_overlay.bench.trial import Case, Trial

Row = dict[str, Any]
_GROUP_PROMPT = 2000
_STOCK_VARIANTS = (sides.DBO.name, sides.TUNED.name)


class _Sides:
    """A case's trials."""

    def __init__(self, case: Case, trials: Sequence[Trial]) -> None:
        self.case = case
        self.trials = {trial.side.name: trial for trial in trials if trial.case == case}

    def seconds(self, side: str, length: int) -> float | None:
        return self.trials[side].first_token.get(length) if side in self.trials else None

    def rate(self, side: str, requests: int) -> float | None:
        return self.trials[side].decode.get(requests) if side in self.trials else None

    def best_stock(self, length: int) -> str | None:
        """The fastest stock side. None without plain stock and a variant, or if a side has failed."""
        tried = {name: self.trials[name] for name in ("stock", *_STOCK_VARIANTS) if name in self.trials}
        times = {name: each.first_token[length] for name, each in tried.items() if length in each.first_token}
        lost = any(name not in times and not trial.finished for name, trial in tried.items())
        if lost or "stock" not in times or times.keys().isdisjoint(_STOCK_VARIANTS):
            return None
        return min(times, key=times.__getitem__)


def report(servers: Servers) -> Row:
    trials = servers.trials
    cases = [_Sides(case, trials) for case in dict.fromkeys(trial.case for trial in trials)]
    in_graphs = [each for each in cases if not each.case.eager]
    moe = [each for each in cases if each.case.workload == "moe"]
    first = (moe or cases)[0].case
    return {
        "dtype": servers.dtype,
        "model": servers.model,
        "shared_gpu": any(each.case.shared_gpu for each in cases),
        "layers": first.layers,
        "experts": first.experts,
        "first_token": [row for each in in_graphs for row in _first_token_rows(each)],
        "decode": [row for each in in_graphs for row in _decode_rows(each)],
        "groups": [_group(each) for each in in_graphs],
        "rows": [row for each in moe if not each.case.eager for row in _brief_rows(each)],
        "eager_rows": [row for each in moe if each.case.eager for row in _brief_rows(each)],
        "left_out": [{"server": trial.name, "what": what} for trial in trials for what in trial.left_out],
        "failures": [
            {"server": trial.name, "why": trial.failure or "The benchmark was stopped first."}
            for trial in trials
            if not trial.finished
        ],
    }


def _first_token_rows(each: _Sides) -> Iterator[Row]:
    wires = {"exact": sides.OVERLAY.name, "int8": sides.INT8.name}
    chosen = {wire: side for wire, side in wires.items() if side in each.trials} or {"exact": wires["exact"]}
    for length in each.case.prompts:
        best = each.best_stock(length)
        for wire, side in chosen.items():
            yield {
                "workload": each.case.workload,
                "ranks": each.case.ranks,
                "prompt_tokens": length,
                "wire": wire,
                "overlay_s": each.seconds(side, length),
                "stock_s": each.seconds("stock", length),
                "best_stock_s": best and each.seconds(best, length),
                "limit_s": each.seconds("limit", length),
                "best_stock": best,
                **{f"{name}_s": each.seconds(name, length) for name in _STOCK_VARIANTS},
            }


def _decode_rows(each: _Sides) -> Iterator[Row]:
    for requests in each.case.requests:
        yield {
            "workload": each.case.workload,
            "ranks": each.case.ranks,
            "requests": requests * each.case.replicas,
            "draft_tokens": each.case.draft_tokens,
            **{f"{side}_tokens_per_s": each.rate(side, requests) for side in ("overlay", "stock", "limit")},
        }


def _brief_rows(each: _Sides) -> Iterator[Row]:
    keys = ("ranks", "requests", "overlay_tokens_per_s", "stock_tokens_per_s")
    return ({key: row[key] for key in keys} for row in _decode_rows(each))


def _group(each: _Sides) -> Row:
    case = each.case
    group: Row = {
        "workload": case.workload,
        "ranks": case.ranks,
        "layers": case.layers,
        "experts": case.experts,
        "draft_tokens": case.draft_tokens,
        "shared_gpu": case.shared_gpu,
        "branched_graphs": False,
        "plan": None,
        "nccl_transports": [],
    }
    for side in ("overlay", "stock"):
        group[f"{side}_first_token_s"] = each.seconds(side, _GROUP_PROMPT)
        group |= {f"{side}_step_ms": None, f"{side}_kernels": []}
    for trial in each.trials.values():
        group |= trial.facts
    return group
