"""Throwaway copies of the installed vLLM, without our patches."""

import os
import shutil
from pathlib import Path

from vllm_overlay.patching import engine
from vllm_overlay.patching.diff import load_patches
from vllm_overlay.patching.installation import Installation


def stock_copy(folder: Path) -> Installation:
    """Unpatched vLLM, made of links in a second or so. Put `folder` first on PYTHONPATH to use it.

    Never write into one of its files: replace it, as the patch engine does.
    """
    installed = Installation.find()
    for tree in (installed.package, installed.dist_info):
        shutil.copytree(tree, folder / tree.name, copy_function=_link)
    copy = Installation.at(folder)
    engine.revert(copy, load_patches())
    return copy


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or another user's file.
        shutil.copy2(source, target)
