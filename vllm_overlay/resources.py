"""Finds the folders that stand at the top of a checkout and travel inside the wheel."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["patches", "csrc"]) -> Path:
    package = Path(__file__).resolve().parent
    packaged = package / name
    return packaged if packaged.is_dir() else package.parent / name
