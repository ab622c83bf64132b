"""Decode context parallelism, and experts shared by replicas: compiled, and in CUDA graphs."""

import pytest
import torch

from tests.serving import checkpoints, observe, server_pool
from vllm_overlay.bench.ranks import mps

pytestmark = pytest.mark.gpu
LAYERS = 2
WIDTH = checkpoints.REAL_WIDTH | {"num_key_value_heads": 2}
"""Context parallelism needs more ranks than KV heads."""
DCP = ("--decode-context-parallel-size", "2", "--cudagraph-capture-sizes", "4")
"""One size of graph. vLLM's warm-up replays the largest on FlashAttention 3's schedule for the smallest."""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    model, _ = checkpoints.save(folder, LAYERS, "cuda", WIDTH)
    torch.cuda.empty_cache()
    with mps() as service:
        # Ranks that take turns on a GPU make any timing meaningless.
        host = {"VLLM_OVERLAY_ALLREDUCE": "host"} if service is None and torch.cuda.device_count() < 4 else {}
    members = {
        "tp1": server_pool.Member(model, 1, flags=("--enforce-eager",)),
        "dcp": server_pool.Member(model, 4, False, DCP, host),
        "dp": server_pool.Member(model, 1, False, ("--enable-expert-parallel",), host, replicas=4),
    }
    with server_pool.start(members, folder) as started:
        yield started


def ready(servers, name):
    servers[name].wait_until_ready()
    return servers[name]


@pytest.mark.parametrize("name", ["dcp", "dp"])
def test_log_probabilities_match_one_gpus(servers, name):
    """One request leaves three replicas idle. The batch's prompts give each another number of rows."""
    errors = observe.log_probability_errors(ready(servers, name), ready(servers, "tp1"))
    print(errors, *observe.plan_lines(servers[name]), sep="\n")
    # The logits reach 4, where bf16 numbers lie 1/32 apart.
    assert errors["mean"] < 1 / 64 and errors["largest"] < 3 / 32


@pytest.mark.parametrize(("name", "gather"), [("dcp", "all_gather"), ("dp", "gather_rows")])
def test_a_decode_step_runs_our_kernels_and_none_of_nccls(servers, name, gather):
    calls = observe.collectives_in_a_decode_step(ready(servers, name))
    print(calls)
    # A replica takes dummy steps after the request, and the first step has no context to share.
    assert min(calls[gather], calls["reduce_scatter_bfloat16"]) > LAYERS * 0.9
    assert not [kernel for kernel in calls if "nccl" in kernel]
