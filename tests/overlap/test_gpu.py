"""Seeded models read a long prompt in halves on the GPU. All ranks may share one GPU."""

import random
import statistics

import pytest

from tests.serving import observe, server_pool
from tests.serving.checkpoints import VOCABULARY
from tests.serving.server_pool import Member
from tests.sharding import checkpoints
from tests.sharding.test_gpu import DENSE, DRAFTS, EAGER, HOST

pytestmark = pytest.mark.gpu
NOISE = 1.2
PROMPT = random.Random(0).choices(range(8, VOCABULARY), k=1500)
_SIZE = {"vocab_size": VOCABULARY, "hidden_size": 1024, "num_hidden_layers": 4}
_SIZE["layer_types"] = ["linear_attention", "full_attention"] * 2
MODELS = {
    "with-drafts": (checkpoints.SMALL["qwen3.5"]["text_config"], 2, DRAFTS),
    "in-two-stages": (checkpoints.SMALL["qwen3.5"]["text_config"], 4, ("-tp", "2", "-pp", "2")),
    # Every token takes every expert, so that rounding swaps none.
    "experts-in-parallel": (
        checkpoints.SMALL["qwen3.5-moe"] | {"num_experts_per_tok": 8},
        2,
        ("--enable-expert-parallel",),
    ),
}


def errors(server, reference):
    """Of reading the prompt, and of decoding from the state that a long prompt has left."""
    pairs = zip(observe.score(server, PROMPT), observe.score(reference, PROMPT), strict=True)
    prompts = [PROMPT[start : start + 700] for start in range(0, 800, 100)]
    decoding = observe.log_probability_errors(server, reference, prompts)["mean"]
    return statistics.mean(abs(a - b) for a, b in pairs), decoding


@pytest.mark.parametrize("name", MODELS)
def test_in_halves_a_hybrid_is_as_near_to_one_rank_as_it_is_whole(tmp_path, name):
    config, ranks, flags = MODELS[name]
    model = checkpoints.save(tmp_path / "model", config | _SIZE)
    members = {
        "tp1": Member(model, 1, flags=EAGER),
        "whole": Member(model, ranks, flags=flags + EAGER, variables=HOST | {"VLLM_OVERLAY_OVERLAP": "off"}),
        "halves": Member(model, ranks, flags=flags, variables=HOST),
    }
    with server_pool.start(members, tmp_path) as servers:
        for server in servers.values():
            server.wait_until_ready()
        whole, halves = (errors(servers[side], servers["tp1"]) for side in ("whole", "halves"))
        print(f"reading and decoding are off by: whole {whole}, halves {halves}")
        assert servers["halves"].log.count("vllm-overlay overlap: on from 256 tokens") == ranks // 2
        assert [observe.reads_in_halves(servers[side], 700) for side in ("whole", "halves")] == [False, True]
        for ours, control in zip(halves, whole, strict=True):
            assert ours <= NOISE * control < 0.1


def test_our_kernels_serve_vllms_own_overlap(tmp_path):
    model, dbo = checkpoints.save(tmp_path / "model", DENSE), ("--enable-dbo",)
    members = {
        "tp1": Member(model, 1, flags=EAGER),
        # Stock would first compile FlashInfer's all-reduce, for minutes.
        "stock": Member(model, 2, True, (*dbo, "-cc.pass_config.fuse_allreduce_rms=false")),
        "ours": Member(model, 2, False, dbo, HOST),
    }
    with server_pool.start(members, tmp_path) as servers:
        for server in servers.values():
            server.wait_until_ready()
        stock, ours = (errors(servers[side], servers["tp1"]) for side in ("stock", "ours"))
        # vLLM splits a prompt from 512 tokens on.
        whole, split = (observe.collectives_in_a_prefill(servers["ours"], tokens) for tokens in (20, 700))
        print(f"reading and decoding are off by: stock {stock}, ours {ours}; whole {whole}, split {split}")
        assert not [name for name in whole | split if "nccl" in name]
        assert sum(split.values()) >= sum(whole.values()) + 2 * DENSE["num_hidden_layers"]
        for error, control in zip(ours, stock, strict=True):
            assert error <= NOISE * control < 0.1
