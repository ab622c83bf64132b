"""Builds csrc/ for the CPU."""

import shutil
import subprocess
from pathlib import Path

from vllm_overlay import resources


def build(folder: Path, edit=None) -> Path:
    """`edit` is (file, old, new): a change to the kernels' source, to plant a bug."""
    shutil.copytree(resources.folder("csrc"), folder, dirs_exist_ok=True)
    for name in ("ptx.cuh", "gpu.cpp"):
        shutil.copy(Path(__file__).with_name(name), folder)
    if edit:
        name, old, new = edit
        source = (folder / name).read_text()
        assert source.count(old) == 1
        (folder / name).write_text(source.replace(old, new))
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
    subprocess.run(["g++", *flags, "gpu.cpp", "-o", "gpu.so"], cwd=folder, check=True)
    return folder / "gpu.so"
