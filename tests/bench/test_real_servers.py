"""`bench --serve` from its command line to its JSON, against real servers of tiny models."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.packaging import CHECKOUT
from tests.support.server import CPU_ENVIRONMENT


def bench(module, *words, **variables):
    command = [sys.executable, "-m", module, "bench", "--serve", *map(str, words), "--json"]
    done = subprocess.run(command, cwd=CHECKOUT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def on_cpu(*words):
    return bench("tests.bench.on_cpu", *words, **CPU_ENVIRONMENT, TORCH_COMPILE_DISABLE="1")


@pytest.mark.server
def test_a_workload_on_the_cpu(tmp_path):
    narrowed = ("--workloads", "dense", "--layers", 1, "--prompts", 100, "--requests", 2)
    report = on_cpu(*narrowed, "--sides", "overlay", "limit", "--plot", tmp_path / "a.svg")
    [first], [decode], [group] = report["first_token"], report["decode"], report["groups"]
    assert (first["workload"], first["prompt_tokens"], first["wire"]) == ("dense", 100, "exact")
    assert first["overlay_s"] > 0 and first["limit_s"] > 0 and first["stock_s"] is None
    assert decode["overlay_tokens_per_s"] > 0 and decode["limit_tokens_per_s"] > 0
    assert group["overlay_step_ms"]["collectives"] > 0 == group["limit_step_ms"]["collectives"]
    assert group["profiled_batch_requests"] == 2
    assert group["overlay_batch_ms"]["collectives"] > 0 == group["limit_batch_ms"]["collectives"]
    assert "dense, 2 ranks: decode" in (tmp_path / "a.svg").read_text(encoding="utf-8")


@pytest.mark.server
def test_a_users_own_model_and_flags_on_the_cpu(tiny_minimax):
    flags = ("-tp", 2, "--port", 1, "--max-model-len", 256, "--kv-cache-memory-bytes", 64 << 20)
    report = on_cpu(tiny_minimax, *flags, "--sides", "stock", "--prompts", 100, 300, "--requests", 2)
    assert report["model"] == str(tiny_minimax) and report["decode"][0]["stock_tokens_per_s"] > 0
    assert [row["stock_s"] is not None for row in report["first_token"]] == [True, False]
    [entry] = report["left_out"]
    assert "A prompt of 300 tokens" in entry["what"] and "256" in entry["what"]


@pytest.mark.gpu
@pytest.mark.exclusive
def test_a_workload_on_the_gpu():
    narrowed = ("--workloads", "dense", "--layers", 2, "--prompts", 2000, "--requests", 1)
    report = bench("vllm_overlay", *narrowed)
    assert all(None not in row.values() for row in (*report["first_token"], *report["decode"]))
    [group] = report["groups"]
    assert group["nccl_transports"] == ["SHM"] and "through host memory" in group["plan"]
    assert group["stock_step_ms"]["collectives"] > 0 == group["limit_step_ms"]["collectives"]
