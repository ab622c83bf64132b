"""Case 1 end to end: a MiniMax-M2 of real width, compiled and in CUDA graphs, with peer access refused."""

import pytest

from tests.serving import checkpoints, fleet, observe
from vllm_overlay.bench.ranks import mps

pytestmark = pytest.mark.gpu
LAYERS = 2
CASES = ("tp2", "tp8", "tp8-int4")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minimax")
    plain, packed = checkpoints.save(folder, LAYERS, "cpu")
    with mps() as service:
        # Ranks that take turns on a GPU make any timing meaningless.
        host = {"VLLM_OVERLAY_ALLREDUCE": "host"} if service is None else {}
    members = {
        "tp1": fleet.Member(plain, 1),
        "tp2": fleet.Member(plain, 2, variables=host),
        "tp8": fleet.Member(plain, 8, variables=host),
        "tp8-int4": fleet.Member(packed, 8, False, observe.CASE_1_FLAGS, observe.CASE_1_VARIABLES | host),
    }
    return members, folder


@pytest.fixture(scope="module", params=CASES)
def pair(request, servers):
    """One at a time beside the reference, so that a GPU of 24 GB is enough."""
    members, folder = servers
    with fleet.start(
        {name: members[name] for name in ("tp1", request.param)}, folder / request.param
    ) as started:
        for server in started.values():
            server.wait_until_ready()
        yield started[request.param], started["tp1"]


def test_log_probabilities_match_one_gpus(pair):
    # The logits reach 4, where bf16 numbers lie 1/32 apart.
    errors = observe.log_probability_errors(*pair)
    assert errors["mean"] < 1 / 32 and errors["largest"] < 4 / 32


def test_a_decode_step_runs_our_kernels(pair):
    calls = observe.collectives_in_a_decode_step(pair[0])
    assert sum(count for name, count in calls.items() if "_shot" in name) == 2 * LAYERS + 1
    assert calls["qk_norm_bfloat16"] == LAYERS
    assert not [name for name in calls if "AllReduce" in name]


def test_one_line_states_the_plan(pair):
    [line] = observe.plan_lines(pair[0])
    assert "all-reduce through host memory" in line
    assert "Lamport workspace" not in pair[0].log
