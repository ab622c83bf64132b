"""Adds a run of `bench --serve` to an earlier one's JSON, so that a long benchmark can be run in parts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_overlay.bench.trial import Trial
from vllm_overlay.errors import OverlayError

Report = dict[str, Any]
_OF_A_CASE, _OF_A_SERVER = ("first_token", "decode", "groups"), ("left_out", "failures")
_OF_THE_MOE = {"rows": False, "eager_rows": True}
"""Whether each list's rows are of eager servers."""


def read(path: Path, run: Report) -> Report:
    """Gives the report in `path`, if `run`, which need have no figures yet, can be added to it."""
    try:
        earlier: Report = json.loads(path.read_bytes())
        theirs, ours = _subject(earlier), _subject(run)
        extended(earlier, run, ())
    except OSError as error:
        raise OverlayError(f"cannot read {path}: {error.strerror}. Check --extend.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise OverlayError(
            f"{path} is not what `bench --serve --json` prints today. Check --extend."
        ) from None
    for what, value in ours.items():
        if theirs[what] != value:
            raise OverlayError(f"{path} is of another {what}: {theirs[what]}. Leave --extend out.")
    return earlier


def extended(earlier: Report, run: Report, trials: Sequence[Trial]) -> Report:
    """Gives `run`, and the earlier rows of what it did not time. No row mixes the figures of two runs."""
    cases, again = set(map(_case, run["groups"])), {trial.case.name: trial.case for trial in trials}
    kept = {key: [row for row in earlier[key] if _case(row) not in cases] for key in _OF_A_CASE}
    for key, eager in _OF_THE_MOE.items():
        ranks = {case.ranks for case in again.values() if (case.workload, case.eager) == ("moe", eager)}
        kept[key] = [row for row in earlier[key] if row["ranks"] not in ranks]
    for key in _OF_A_SERVER:
        kept[key] = [row for row in earlier[key] if row["server"].rpartition("-")[0] not in again]
    of_the_rows = earlier if kept["rows"] and not run["rows"] else run
    return (
        run
        | {key: rows + run[key] for key, rows in kept.items()}
        | {key: of_the_rows[key] for key in ("layers", "experts")}
        | {"shared_gpu": earlier["shared_gpu"] or run["shared_gpu"]}
    )


def _subject(report: Report) -> dict[str, object]:
    gpus = ", ".join(report["machine"]["gpus"])
    return {"version": report["version"], "set of GPUs": gpus, "model": report["model"] or "the workloads"}


def _case(row: dict[str, Any]) -> tuple[str, int, int]:
    return row["workload"], row["ranks"], row.get("draft_tokens", 0)
