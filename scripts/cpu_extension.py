"""Compiles vLLM's CPU kernels, which its wheel leaves out.

Upstream's build fetches oneDNN and triton-cpu from GitHub and wants libnuma and Python's headers.
This one needs a C++ compiler alone: it builds the AVX2 kernels and the Triton-free model runner's.
"""

import fcntl
import hashlib
import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from package_index import cache_folder, unpack_vllm_source

SOURCES = """cpu_attn cpu_fused_moe sgl-kernels/fla torch_bindings activation block_table cpu_isa
    dynamic_4bit_int_moe_cpu fp8_quant input_batch layernorm mamba_cpu mla_decode pos_encoding
    sampling_kernels spec_decode_utils topk_topp_sampler utils"""
FLAGS = """-std=gnu++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -DTORCH_EXTENSION_NAME=_C
    -DVLLM_CPU_EXTENSION -DVLLM_STANDALONE_CPU_MRV2 -DVLLM_NUMA_DISABLED"""
MEMORY_PER_JOB = 2 << 30


def cached_extension(vllm_version: str) -> Path:
    """The library for this interpreter's torch, built on first use."""
    torch = importlib.metadata.distribution("torch")
    recipe = hashlib.sha256(f"{SOURCES.split()}{FLAGS.split()}".encode()).hexdigest()[:8]
    library = cache_folder() / f"cpu-vllm{vllm_version}-torch{torch.version}-{recipe}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            print("Compiling vLLM's CPU kernels. This takes a few minutes, once.", flush=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as work:
                csrc = _fetch_sources(vllm_version, Path(work))
                _compile(csrc, Path(str(torch.locate_file("torch")))).replace(library)
    return library


def _fetch_sources(version: str, work: Path) -> Path:
    csrc = unpack_vllm_source(version, "csrc", work)
    _run([sys.executable, "generate_cpu_attn_dispatch.py"], csrc / "cpu")
    # The guard round oneDNN's operators.
    _cut(
        csrc / "cpu/torch_bindings.cpp",
        r"(?<=// Quantization\n#if defined\(__AVX512F__\)) \|\| defined\(__AVX2__\)",
    )
    # torch loads the library as a set of operators, so it need not be a Python module.
    _cut(csrc / "cpu/torch_bindings.cpp", r"REGISTER_EXTENSION\(\w+\)")
    _cut(csrc / "core/registration.h", r"#include <Python\.h>")
    return csrc


def _cut(source: Path, pattern: str) -> None:
    text, count = re.subn(pattern, "", source.read_text(encoding="utf-8"))
    if count != 1:
        raise SystemExit(f"vLLM's {source.name} has changed: {pattern} matches {count} times, not once.")
    source.write_text(text, encoding="utf-8")


def _compile(csrc: Path, torch: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    includes = (csrc, csrc / "cpu", torch / "include", torch / "include/torch/csrc/api/include")
    compile_ = [*compiler, *FLAGS.split(), *(f"-I{folder}" for folder in includes)]
    # Most of the time goes into torch's headers, so they are parsed once.
    (csrc / "prelude.h").write_text("#include <torch/all.h>\n")
    _run([*compile_, "-x", "c++-header", "prelude.h", "-o", "prelude.h.gch"], csrc)
    names = SOURCES.split()
    commands = [[*compile_, "-include", "prelude.h", "-c", f"cpu/{n}.cpp", "-o", f"cpu/{n}.o"] for n in names]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with ThreadPoolExecutor(max(1, min(len(os.sched_getaffinity(0)), memory // MEMORY_PER_JOB))) as pool:
        list(pool.map(lambda command: _run(command, csrc), commands))
    libraries = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"]
    _run([*compiler, "-shared", "-fopenmp", *(f"cpu/{n}.o" for n in names), *libraries, "-o", "cpu.so"], csrc)
    return csrc / "cpu.so"


def _run(command: list[str], folder: Path) -> None:
    try:
        subprocess.run(command, cwd=folder, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(
            f"Cannot compile vLLM's CPU kernels: {error}\nThey need g++ 12 or later; CXX names another."
        ) from None
