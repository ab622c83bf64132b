"""The real dynamic linker, with stand-ins for the driver's library."""

import shutil
import subprocess

import pytest

from tests.support.fake_nvml import make_machine
from vllm_overlay.machine.libcuda import find_libcuda

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def library(folder, version, status):
    folder.mkdir()
    path = folder / f"libcuda.so.{version}"
    source = f"int cuInit(unsigned flags) {{ return {status}; }}"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    (folder / "libcuda.so.1").symlink_to(path)
    return str(folder)


def test_cuinit_is_called_only_in_doubt(tmp_path):
    environ = {"LD_LIBRARY_PATH": library(tmp_path / "host", "595.71.05", 802)}
    found = find_libcuda(make_machine(2), environ)
    assert (found.version, found.init_status) == ("595.71.05", None)
    assert find_libcuda(make_machine(2, fabric="in progress"), environ).init_status == 802


def test_the_compatibility_library_comes_first_once_it_is_enabled(tmp_path):
    environ = {
        "LD_LIBRARY_PATH": library(tmp_path / "host", "595.71.05", 0),
        "VLLM_CUDA_COMPATIBILITY_PATH": library(tmp_path / "compat", "580.65.06", 803),
    }
    assert find_libcuda(make_machine(1), environ).version == "595.71.05"
    found = find_libcuda(make_machine(1), environ | {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"})
    assert (found.version, found.init_status) == ("580.65.06", 803)
    library(tmp_path / "cuda-compat", "590.48.01", 0)
    conda = {"CONDA_PREFIX": str(tmp_path), "VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}
    assert find_libcuda(make_machine(1), conda).version == "590.48.01"
