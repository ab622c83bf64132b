"""Every VLLM_OVERLAY_* variable. No other module reads them."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

from vllm_overlay.errors import OverlayError

PREFIX = "VLLM_OVERLAY_"
NAMES = frozenset(
    PREFIX + name
    for name in (
        "ALLREDUCE",
        "CACHE",
        "FUSE_NORM",
        "HANG_TIMEOUT",
        "OVERLAP",
        "PADDING",
        "PREFLIGHT",
        "PREFLIGHT_SKIP",
        "WIRE",
    )
)

AllReduceChoice = Literal["auto", "host", "peer", "nccl"]
PaddingMode = Literal["auto", "off"]
PreflightMode = Literal["on", "warn", "off"]
OverlapMode = Literal["auto", "off"]
Wire = Literal["exact", "int8"]
_Choice = TypeVar("_Choice", bound=str)


@dataclass(frozen=True)
class Settings:
    allreduce: AllReduceChoice = "auto"
    cache: Path | None = None
    """Where compiled kernels are kept; None puts them under vLLM's cache."""
    fuse_norm: bool = True
    """Whether an all-reduce and the norm after it may be one kernel."""
    hang_timeout: float | None = None
    """Seconds that one rank may keep the others waiting; None follows vLLM's step timeout."""
    overlap: OverlapMode = "auto"
    padding: PaddingMode = "auto"
    preflight: PreflightMode = "on"
    preflight_skip: frozenset[str] = frozenset()
    """The ids of findings to leave out."""
    wire: Wire = "exact"


def read_settings(environ: Mapping[str, str] | None = None) -> Settings:
    """Reads the settings. An empty variable counts as unset, and a bad value raises OverlayError."""
    values = {
        name.removeprefix(PREFIX): _unquoted(value)
        for name, value in (os.environ if environ is None else environ).items()
        if name in NAMES and _unquoted(value)
    }
    return Settings(
        allreduce=_choice(values, "ALLREDUCE", get_args(AllReduceChoice)),
        cache=_expanded(values["CACHE"]) if "CACHE" in values else None,
        fuse_norm=_choice(values, "FUSE_NORM", ("1", "0")) == "1",
        hang_timeout=_seconds(values, "HANG_TIMEOUT"),
        overlap=_choice(values, "OVERLAP", get_args(OverlapMode)),
        padding=_choice(values, "PADDING", get_args(PaddingMode)),
        preflight=_choice(values, "PREFLIGHT", get_args(PreflightMode)),
        preflight_skip=frozenset(values.get("PREFLIGHT_SKIP", "").lower().replace(",", " ").split()),
        wire=_choice(values, "WIRE", get_args(Wire)),
    )


def hang_timeout(step_timeout: float) -> float:
    """The seconds without progress that make a hang, which may be infinite.

    `step_timeout` is vLLM's VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS. With 0 or less there, stock vLLM puts no
    limit on a lone GPU, and fails the first step of several.
    """
    return read_settings().hang_timeout or (float(step_timeout) if step_timeout > 0 else math.inf)


def cache_folder() -> Path:
    """The folder of our caches. By default it is inside vLLM's, so that whatever keeps that keeps ours."""
    if (chosen := read_settings().cache) is not None:
        return chosen
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    vllm_cache = os.environ.get("VLLM_CACHE_ROOT") or f"{user_cache}/vllm"
    return _expanded(vllm_cache) / "overlay"


def _expanded(path: str) -> Path:
    """Expands `~`. Path.expanduser raises for a user ID with no home, as containers have."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _unquoted(value: str) -> str:
    """Strips what an env file leaves on a value: Docker keeps quotes, and Windows carriage returns."""
    value = value.strip()
    if len(value) >= 2 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1].strip()
    return value


def _choice(values: Mapping[str, str], name: str, choices: tuple[_Choice, ...]) -> _Choice:
    """Reads a variable that takes one of `choices`. The first is the default."""
    given = values.get(name, choices[0])
    for choice in choices:
        if choice == given.lower():
            return choice
    hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(given.lower(), choices, 1))
    raise OverlayError(f"{PREFIX}{name} is {given!r}. Set it to one of: {', '.join(choices)}.{hint}")


def _seconds(values: Mapping[str, str], name: str) -> float | None:
    if name not in values:
        return None
    try:
        seconds = float(values[name].removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= 86400:
        raise OverlayError(f"{PREFIX}{name} is {values[name]!r}. Set it to seconds, from 1 to 86400.")
    return seconds
