import json
import subprocess
import sys

import pytest

from vllm_overlay.launch.gpu import why_no_gpu


def bench(*arguments):
    command = [sys.executable, "-m", "vllm_overlay", "bench", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["--ranks", "9"], "--ranks"), (["--sizes", "3"], "'3'"), (["--sizes", "1000MiB"], "256 MiB")],
)
def test_bad_arguments_are_named(arguments, named):
    result = bench(*arguments)
    assert result.returncode == 2 and named in result.stderr and "Traceback" not in result.stderr


@pytest.mark.skipif(not why_no_gpu(), reason="this machine has a GPU")
def test_without_a_gpu_it_says_so():
    result = bench("--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert "found no GPU" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.gpu
def test_the_json_has_a_row_for_each_size():
    result = bench("--json", "--ranks", "3", "--sizes", "2", "6KiB")
    if "nvidia-cuda-mps-control" in result.stderr:
        pytest.skip("needs three GPUs, or MPS")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [(row["ranks"], row["bytes"]) for row in report["rows"]] == [(3, 2), (3, 6144)]
    assert report["groups"][0]["nccl_transports"] == ["SHM"]
