"""Finds out which libcuda vLLM's workers would load, by loading it in a disposable process."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from vllm_overlay.machine.model import Libcuda, Machine

_DEADLINE = 10
_HOST_FOLDERS = ("/usr/lib/*-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/nvidia/lib64")
# cuInit creates no context, but takes seconds on a large machine: it is called only to settle a doubt.
_CHILD = """
import ctypes, sys
library = ctypes.CDLL("libcuda.so.1")
path = next(line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if "/libcuda.so" in line)
print(path, flush=True)
if not path.endswith(sys.argv[1]):
    print(library.cuInit(0), flush=True)
"""


def compatibility_enabled(environ: Mapping[str, str]) -> bool:
    return environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")


def find_libcuda(machine: Machine, environ: Mapping[str, str]) -> Libcuda | None:
    """None where it cannot be told. Under WSL the library is Windows's, and its name has no version."""
    if not machine.gpus or machine.driver_version is None or machine.host.wsl:
        return None
    expected = f"libcuda.so.{machine.driver_version}"
    doubt = any(gpu.fabric not in (None, "none", "ready") for gpu in machine.gpus)
    lines = _run("?" if doubt else expected, environ).splitlines()
    if not lines:
        return None
    version = re.search(r"libcuda\.so\.(\d{3}\.[\d.]+)$", lines[0])
    copies = (path for folder in _HOST_FOLDERS for path in Path("/").glob(f"{folder[1:]}/{expected}"))
    return Libcuda(
        path=lines[0],
        version=version[1] if version else None,
        init_status=int(lines[1]) if lines[1:] and lines[1].isdecimal() else None,
        host_path=next(map(str, copies), None),
    )


def _compatibility_folder(environ: Mapping[str, str]) -> str | None:
    """Where vLLM looks, in its order."""
    conda = environ.get("CONDA_PREFIX") and f"{environ['CONDA_PREFIX']}/cuda-compat"
    toolkits = sorted(map(str, Path("/usr/local").glob("cuda-*.*/compat")), reverse=True)
    folders = filter(None, (environ.get("VLLM_CUDA_COMPATIBILITY_PATH"), conda, *toolkits))
    return next(filter(os.path.isdir, folders), None)


def _run(trusted_name: str, environ: Mapping[str, str]) -> str:
    # A mistake in the list of GPUs would fail cuInit too, and has its own finding.
    env = {name: value for name, value in environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    if compatibility_enabled(environ):  # vLLM puts this folder first for the processes that it starts.
        folders = (_compatibility_folder(env), env.get("LD_LIBRARY_PATH"))
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    command = [sys.executable, "-I", "-S", "-c", _CHILD, trusted_name]
    with contextlib.suppress(OSError):
        child = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        try:
            output = child.communicate(timeout=_DEADLINE)[0]
        except subprocess.TimeoutExpired as late:
            child.kill()  # Not waited for: a process that is stuck in the driver may never end.
            output = late.output or b""
        return output.decode(errors="replace")
    return ""
