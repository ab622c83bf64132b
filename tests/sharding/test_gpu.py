"""Padded models on the GPU, compiled and in CUDA graphs, beside one rank. All ranks may share one GPU."""

import re

import pytest
import torch
import transformers

from tests.serving import checkpoints as real_width
from tests.serving import observe, server_pool
from tests.serving.server_pool import Member
from tests.sharding import checkpoints
from tests.support.models import CHAT_MODEL
from tests.support.packaging import CHECKOUT

pytestmark = pytest.mark.gpu
EAGER, SHORT = ("--enforce-eager",), ("--max-model-len", "2048")
HOST = {"VLLM_OVERLAY_ALLREDUCE": "host"}
"""Our kernels take every size, so that no start waits for their timing."""
_SIZE = {"vocab_size": real_width.VOCABULARY, "hidden_size": 1024}
HYBRID = checkpoints.SMALL["qwen3.5"]["text_config"] | _SIZE
DENSE = checkpoints.SMALL["qwen3"] | _SIZE | {"num_attention_heads": 16, "num_key_value_heads": 4}
DRAFTS = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}')


def errors_by_server(members, folder, prompts=None):
    """Starts the servers together, and compares each with the one named tp1."""
    with server_pool.start(members, folder) as servers:
        for server in servers.values():
            server.wait_until_ready()
        reference = servers.pop("tp1")
        found = {
            name: observe.log_probability_errors(each, reference, prompts) for name, each in servers.items()
        }
        print(found)
        for name, server in servers.items():
            assert ("pads the model" in server.log) != members[name].stock
            if "--speculative-config" in members[name].flags:
                drafts = re.search(
                    r"^vllm:spec_decode_num_drafts_total\S* (\S+)", server.get("/metrics").text, re.M
                )
                assert float(drafts[1]) > 0
        return found


def assert_within_rounding(found):
    # The logits reach 4, where bf16 numbers lie 1/32 apart. Misplaced padding gives errors of 0.2 and more.
    for name, errors in found.items():
        assert errors["mean"] < 1 / 64 and errors["largest"] < 1 / 8, name


def test_minimax_on_six_ranks_with_and_without_expert_parallelism(tmp_path):
    plain, _ = real_width.save(tmp_path, 2, "cuda")
    torch.cuda.empty_cache()
    members = {
        "tp1": Member(plain, 1, flags=EAGER),
        "tp6": Member(plain, 6, variables=HOST),
        "tp6-ep": Member(plain, 6, flags=("--enable-expert-parallel",), variables=HOST),
    }
    assert_within_rounding(errors_by_server(members, tmp_path))


def test_the_trained_model_on_two_ranks_is_as_near_to_one_as_stock_is_on_three(tmp_path):
    text = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).encode(
        (CHECKOUT / "README.md").read_text("utf-8")
    )
    members = {
        "tp1": Member(CHAT_MODEL, 1, True, SHORT + EAGER),
        "stock": Member(CHAT_MODEL, 3, True, SHORT),
        "padded": Member(CHAT_MODEL, 2, False, SHORT, HOST),
    }
    found = errors_by_server(members, tmp_path, [text[start : start + 60] for start in range(0, 1920, 60)])
    assert found["padded"]["mean"] <= 1.2 * found["stock"]["mean"] < 0.1


def test_a_hybrid_with_draft_tokens_on_three_ranks(tmp_path):
    model = checkpoints.save(tmp_path / "model", HYBRID)
    members = {"tp1": Member(model, 1, flags=EAGER), "tp3": Member(model, 3, flags=DRAFTS, variables=HOST)}
    assert_within_rounding(errors_by_server(members, tmp_path))


def test_a_quantised_dense_model_on_three_ranks(tmp_path):
    plain, packed = (
        checkpoints.save(tmp_path / str(how), DENSE, "awq", unpacked=how) for how in (True, False)
    )
    # An older driver cannot load Marlin on Hopper.
    triton = ("--linear-backend", "triton")
    members = {"tp1": Member(plain, 1, flags=EAGER), "awq": Member(packed, 3, flags=triton, variables=HOST)}
    assert_within_rounding(errors_by_server(members, tmp_path))
