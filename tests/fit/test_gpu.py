"""`suggest` and `fit` against real servers, with dummy weights."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from scripts.fit_check.cases import HYBRID
from scripts.fit_check.processor import save_processor
from tests.fit import configs
from tests.support.server import Server, launch, path_with_tests
from vllm_overlay.bench import server_pool
from vllm_overlay.bench.ranks import run_ranks
from vllm_overlay.fit.hardware import context_here, usable_gpus
from vllm_overlay.fit.hooks import compiler_scratch

pytestmark = pytest.mark.gpu
GIB = 1 << 30
TOLERANCE = 0.03 * 22 * GIB
"""3% of a 3090's budget. The errors do not shrink with the share of a larger GPU that these tests take."""
KV_VALUES = 4 * 2 * 8 * 128
"""Of a token in `tight_model`."""
AIMS = ("latency", "throughput", "context")
LAYOUTS = {"tensor": ("-tp", "2"), "pipeline": ("-tp", "1", "-pp", "2")}
ALONE = ("--worker-extension-cls", "tests.fit.own_gpu.Extension")
WITH_TESTS = {"PYTHONPATH": path_with_tests()}


def started(*words):
    command = [sys.executable, "-m", "vllm_overlay", *map(str, words), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def answer(process):
    output = process.communicate(timeout=300)[0]
    print(output)
    assert process.returncode == 0
    return json.loads(output)


def tight_model(folder, memory_bytes):
    """A model and flags with which memory, not the model, limits the context."""
    config = configs.qwen3(4096, 12288, 4, 32, max_position_embeddings=1 << 20)
    (folder / "config.json").write_text(json.dumps(config))
    share = f"{10 * GIB / memory_bytes:.3f}"
    return [folder, "--load-format", "dummy", "--skip-tokenizer-init", "--gpu-memory-utilization", share]


@pytest.fixture(scope="module")
def suggestions(tmp_path_factory):
    """For each aim, the best layout and its server, which may still be starting."""
    gpu = usable_gpus(context_here([]))[0]
    words = tight_model(tmp_path_factory.mktemp("model"), gpu.memory_bytes)
    processes = {aim: started("suggest", *words, "--for", aim) for aim in AIMS}
    layouts = {aim: answer(process)["layouts"][0] for aim, process in processes.items()}
    with ExitStack() as stack:
        servers = {}
        for aim, layout in layouts.items():
            variables = layout["variables"] | WITH_TESTS
            servers[aim] = stack.enter_context(
                launch(*layout["arguments"], *ALONE, small=False, env=variables)
            )
        yield {aim: (layouts[aim], servers[aim]) for aim in AIMS}


@pytest.mark.parametrize("aim", AIMS)
def test_the_suggestion_serves_as_it_is_printed(suggestions, aim):
    layout, server = suggestions[aim]
    server.wait_until_ready()
    served = server.get("/v1/models").json()["data"][0]["max_model_len"]
    print(f"{aim}: {served:,} tokens served, and {layout['max_model_len']:,} estimated")
    assert len(server.greedy_tokens([5] * 3000, 8)) == 8
    a_token = KV_VALUES * (1 if "fp8" in layout["arguments"] else 2)
    assert served * a_token == pytest.approx(layout["max_model_len"] * a_token, abs=TOLERANCE)


def peak_after_a_compile(_):
    """An encoder takes 64 MiB, and then a compile 256, which only the garbage collector frees."""
    weights = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
    weights.new_empty(64 << 20)
    with compiler_scratch.not_in_the_peak():
        cycle = [weights.new_empty(256 << 20)]
        cycle.append(cycle)
        del cycle
    return torch.cuda.max_memory_allocated() >> 20


def test_a_compile_leaves_the_peak_as_it_was():
    assert run_ranks(peak_after_a_compile, 1, {}, timeout=300) == [32 + 64]


def hybrid_model(folder):
    """Two periods of layers, so that each pipeline stage has both kinds."""
    (folder / "config.json").write_text(
        json.dumps(HYBRID | {"text_config": HYBRID["text_config"] | {"num_hidden_layers": 8}})
    )
    save_processor(folder)
    return ("--load-format", "dummy", "--enforce-eager", "--max-model-len", "4096")


def test_each_ranks_weights_and_activations(tmp_path):
    """Ranks that share a GPU see each other's memory, so each process reports its own."""
    (model := tmp_path / "model").mkdir()
    flags = (*hybrid_model(model), "--kernel-config.enable_jit_warmup=false")
    gpu = usable_gpus(context_here([]))[0]
    cards = ("--gpus", f"2x {gpu.name}")
    fits = {
        name: started("fit", model, *server_pool._FLAGS, *flags, *each, *cards)
        for name, each in LAYOUTS.items()
    }
    members = {
        name: server_pool.Member(model, 2, False, (*flags, *each), WITH_TESTS)
        for name, each in LAYOUTS.items()
    }
    pairs = []
    with server_pool.start(members, tmp_path, print, "tests.fit.gpu_worker.Worker") as servers:
        for name, plain in servers.items():
            (server := Server(**vars(plain))).wait_until_ready()
            ranks = server.post("/collective_rpc", {"method": "own_memory"}).json()["results"]
            pairs += [(name, *pair) for pair in zip(answer(fits[name])["gpus"], ranks, strict=True)]
    for name, ours, theirs in pairs:
        print(name, {key: size / GIB for key, size in theirs.items()}, end=" against ")
        print(ours["weight_bytes"] / GIB, ours["activation_bytes"] / GIB)
    for _, ours, theirs in pairs:
        assert ours["weight_bytes"] == pytest.approx(theirs["weights"], rel=0.02)
        assert ours["activation_bytes"] == pytest.approx(theirs["activations"], abs=TOLERANCE)
