"""Drops a set of files from the page cache, and measures what that gave back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.machine import linux
from vllm_overlay.memory import page_cache


@dataclass(frozen=True)
class Usage:
    model: int | None
    """Cached bytes of the files. None if Linux will not tell for one of them."""
    machine: int | None
    """Cached bytes of all files."""


@dataclass(frozen=True)
class Reclaimed:
    size: int
    before: Usage
    after: Usage
    errors: list[tuple[Path, str]]


def reclaim(files: Sequence[Path]) -> Reclaimed:
    before = _usage(files)
    size, errors = 0, []
    for path in files:
        try:
            size += path.stat().st_size
            page_cache.drop(path)
        except OSError as error:
            errors.append((path, error.strerror or str(error)))
    return Reclaimed(size, before, _usage(files), errors)


def _usage(files: Sequence[Path]) -> Usage:
    try:
        amounts = [page_cache.cached_bytes(path) for path in files]
    except OSError:
        amounts = [None]
    model = None if None in amounts else sum(filter(None, amounts))
    return Usage(model, linux.read_host(Path("/")).page_cache_bytes)
