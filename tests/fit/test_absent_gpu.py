"""Sizing runs in a fork, where CUDA must not start."""

import json
import os
import subprocess
import sys

from tests.fit import configs

# CUDA's runtime and its Python bindings look every function up through cuGetProcAddress.
_LIBCUDA = """
#include <signal.h>
#include <string.h>
int cuInit(unsigned flags) { return raise(SIGSEGV); }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
static int no_device(void) { return 100; }
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = no_device;
    if (!strcmp(name, "cuInit")) *found = cuInit;
    if (!strcmp(name, "cuDriverGetVersion")) *found = cuDriverGetVersion;
    if (!strcmp(name, "cuGetProcAddress")) *found = cuGetProcAddress_v2;
    if (status) *status = 0;
    return 0;
}
"""


def test_suggest_never_starts_the_driver(tmp_path):
    """On Hopper, vLLM imports FlashInfer, and for an FP8 cache DeepGEMM."""
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=_LIBCUDA, text=True, check=True)
    (tmp_path / "config.json").write_text(json.dumps(configs.qwen3(4096, 12288, 2, 32)))
    command = [sys.executable, "-m", "vllm_overlay", "suggest", tmp_path, "--gpus", "H200", "--json"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    answer = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE).stdout)
    assert answer["layouts"], answer["notes"]
