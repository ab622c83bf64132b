"""Our kernels beside vLLM's own overlap, on emulated GPUs."""

import pytest

from tests.overlap import microbatches
from tests.support.fake_nvml import make_machine
from tests.worker import checks
from tests.worker.ranks import Scene

DBO, WHOLE = {"enable_dbo": True}, ["compute"] * 2
FOR_EXPERTS = {"dbo_schedule": "dispatch-combine-overlap"}
FORCED = {"VLLM_OVERLAY_ALLREDUCE": "host"}


@pytest.mark.parametrize(
    ("schedule", "variables", "split"),
    [
        ("all-reduce-overlap", {}, ["comm"] * 2),
        ("all-reduce-overlap", FORCED, ["comm"] * 2),
        ("dispatch-combine-overlap", FORCED, []),
    ],
)
def test_whole_steps_keep_them_and_a_split_step_has_them_on_one_stream(on_ranks, schedule, variables, split):
    scene = Scene(make_machine(2), variables=variables, parallel=DBO | {"dbo_schedule": schedule})
    seen = on_ranks(microbatches.streams_of_our_kernels, scene, schedule)
    fuses_norm = schedule != "all-reduce-overlap"  # With one replica, vLLM splits no step for the other.
    assert seen == [([WHOLE, split, WHOLE], fuses_norm)] * 2


@pytest.mark.parametrize(
    ("parallel", "widest"),
    [(DBO | {"dbo_schedule": "all-reduce-overlap"}, 8), (DBO | FOR_EXPERTS, 32), ({}, 32)],
)
def test_large_all_reduces_leave_most_sms_to_the_other_microbatch(on_ranks, parallel, widest):
    assert on_ranks(microbatches.widest_grid, Scene(make_machine(2), parallel=parallel)) == [widest] * 2


def test_with_batch_invariance_every_step_is_nccls(on_ranks):
    scene = Scene(make_machine(2), variables={"VLLM_BATCH_INVARIANT": "1"}, parallel=DBO)
    first, _ = on_ranks(checks.summary, scene)
    assert not first.host and "the steps that --enable-dbo splits must sum as" in first.log[0]
