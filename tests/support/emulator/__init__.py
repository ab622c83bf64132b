"""Builds csrc/ for the CPU."""

import shutil
import subprocess
from pathlib import Path

from vllm_overlay import resources
from vllm_overlay.collectives.ops.registry import KERNELS
from vllm_overlay.collectives.runtime.layout import INBOX_BYTES


def build(folder: Path, edit=None) -> Path:
    """`edit` is (file, old, new): a change to the kernels' source, to plant a bug."""
    shutil.copytree(resources.folder("csrc"), folder, dirs_exist_ok=True)
    for name in ("ptx.cuh", "gpu.cpp"):
        shutil.copy(Path(__file__).with_name(name), folder)
    files, jobs = {kernel.file for kernel in KERNELS}, {kernel.job.__name__ for kernel in KERNELS}
    include = '#include "{}.cu"\n#undef KERNEL\n#undef KERNEL_OF\n'
    (folder / "kernels.inc").write_text("".join(map(include.format, sorted(files))))
    (folder / "launchers.inc").write_text("".join(f"LAUNCHER({job})\n" for job in sorted(jobs)))
    if edit:
        name, old, new = edit
        source = (folder / name).read_text()
        assert source.count(old) == 1
        (folder / name).write_text(source.replace(old, new))
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
    flags.append(f"-DINBOX_BYTES={INBOX_BYTES}")
    subprocess.run(["g++", *flags, "gpu.cpp", "-o", "gpu.so"], cwd=folder, check=True)
    return folder / "gpu.so"
