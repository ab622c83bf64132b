"""Case 1 end to end: a MiniMax-M2 of real width, compiled and in CUDA graphs, with peer access refused."""

import pytest
import torch

from tests.serving import checkpoints, observe, server_pool
from vllm_overlay.bench.ranks import mps

pytestmark = pytest.mark.gpu
LAYERS = 4


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minimax")
    plain, packed = checkpoints.save(folder, LAYERS, "cuda")
    torch.cuda.empty_cache()
    with mps() as service:
        # Ranks that take turns on a GPU make any timing meaningless.
        host = {"VLLM_OVERLAY_ALLREDUCE": "host"} if service is None and torch.cuda.device_count() < 8 else {}
    members = {
        "tp1": server_pool.Member(plain, 1, flags=("--enforce-eager",)),
        "tp2": server_pool.Member(plain, 2, variables=host),
        "tp8-int4": server_pool.Member(
            packed, 8, False, observe.CASE_1_FLAGS, observe.CASE_1_VARIABLES | host
        ),
    }
    with server_pool.start(members, folder) as started:
        started["tp1"].wait_until_ready()
        yield started


@pytest.fixture(params=["tp2", "tp8-int4"])
def server(request, servers):
    servers[request.param].wait_until_ready()
    return servers[request.param]


def test_experts_in_parallel_read_long_prompts_in_halves(servers):
    servers["tp8-int4"].wait_until_ready()
    assert "vllm-overlay overlap: on from 512 tokens" in servers["tp8-int4"].log
    assert observe.reads_in_halves(servers["tp8-int4"], 700)


def test_log_probabilities_match_one_gpus(server, servers):
    # The logits reach 4, where bf16 numbers lie 1/32 apart.
    errors = observe.log_probability_errors(server, servers["tp1"])
    print(errors)
    assert errors["mean"] < 1 / 64 and errors["largest"] < 3 / 32


def test_a_decode_step_runs_our_kernels_and_none_of_nccls(server):
    calls = observe.collectives_in_a_decode_step(server)
    print(calls)
    norms = sum(count for name, count in calls.items() if name.startswith("add_norm"))
    assert (norms, calls["qk_norm_bfloat16"], calls["all_gather"]) == (2 * LAYERS, LAYERS, 1)
    assert not [name for name in calls if "nccl" in name]


def test_one_line_states_the_plan(server):
    [line] = observe.plan_lines(server)
    print(line)
    assert "all-reduce through host memory" in line
    assert "Lamport workspace" not in server.log


def test_case_1s_parsers_answer_a_chat_with_tools(servers):
    servers["tp8-int4"].wait_until_ready()
    assert observe.chat_tokens(servers["tp8-int4"]) == 8
