"""Case 5, and the buffers of vLLM's custom and symmetric-memory all-reduces."""

from dataclasses import replace

import pytest

from tests.p2p import checks
from tests.p2p.workers import STUCK, Scene, switched
from tests.support.fake_nvml import make_machine

GEFORCE = make_machine(2, p2p=True, name="NVIDIA GeForce RTX 5090", compute_capability=(12, 0))
SLEEP = {"model_config.enable_sleep_mode": True}
NOT_LATE = {"NCCL_GRAPH_REGISTER": "0"}


def test_a_patched_drivers_peer_access_is_neither_used_nor_probed(stock, patched):
    scene = Scene(GEFORCE, config=SLEEP)
    assert [rank.late_buffers for rank in stock(checks.capture_a_graph, scene)] == [1, 1]
    ranks = patched(checks.started_and_summed, scene)
    for rank in ranks:
        assert (rank.plan.backend, rank.plan.peer_islands, rank.paths, rank.probes) == ("host", (), set(), [])
        assert rank.nccl_saw[0] == {"NCCL_P2P_LEVEL": "NVL"} | NOT_LATE
        assert not rank.calls["cudaIpcOpenMemHandle"] and not rank.calls["open_mem_handle"]
    assert any("GeForce" in line and "VLLM_OVERLAY_ALLREDUCE=peer" in line for line in ranks[0].log)


def test_opting_back_in_probes_and_still_registers_nothing_late(patched):
    for rank in patched(checks.capture_a_graph, Scene(GEFORCE, variables={"VLLM_OVERLAY_ALLREDUCE": "peer"})):
        assert (rank.plan.peer_islands, rank.probes, rank.late_buffers) == (((0, 1),), ["0,1 1,0"], 0)
        assert rank.nccl_saw[0] == NOT_LATE


@pytest.mark.parametrize(
    "more", [{"config": SLEEP}, {"variables": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}]
)
def test_memory_that_ipc_cannot_export_is_copied_in_graphs(stock, patched, more):
    for vllm, late in ((stock, 1), (patched, 0)):
        for rank in vllm(checks.capture_a_graph, Scene(switched(2), **more)):
            assert "ca" in rank.paths and rank.late_buffers == late
            assert rank.nccl_saw[0] == ({} if late else NOT_LATE)


def test_a_healthy_machine_still_registers_its_graphs_tensors(patched):
    assert [rank.late_buffers for rank in patched(checks.capture_a_graph, Scene(switched(2)))] == [1, 1]


@pytest.mark.parametrize(
    ("call", "left"),
    [
        ("allocate_shared_buffer_and_handle", {"symm_mem", "fi_ar"}),
        ("open_mem_handle", {"symm_mem", "fi_ar"}),
        ("can_device_access_peer", {"symm_mem", "fi_ar"}),
        ("symmetric_empty", {"ca", "fi_ar"}),
        ("end_of_rendezvous", {"ca", "fi_ar"}),
    ],
)
def test_a_failure_on_one_rank_costs_all_ranks_that_path_and_no_more(stock, patched, call, left):
    scene = Scene(switched(2), faults={1: {call}})
    healthy, culprit = stock(checks.started, scene)
    assert healthy == STUCK
    assert culprit == STUCK or not isinstance(culprit, str) or f"CUDA error in {call}" in culprit
    for rank in patched(checks.started_and_summed, scene):
        assert rank.paths == left and bool(rank.bytes_held) == ("ca" in left)


def test_a_rank_that_leaves_the_others_inside_torchs_rendezvous_ends_the_start(stock, patched):
    assert stock(checks.started, Scene(switched(2), faults={1: {"rendezvous"}})) == [STUCK] * 2
    waiting, error = patched(checks.started, Scene(switched(2), faults={1: {"rendezvous"}}, fatal=True))
    assert waiting == STUCK and error.startswith("OverlayError: Rank 1 failed")
    assert error.endswith("invalid device ordinal. Start with --disable-custom-all-reduce.")


def test_so_does_one_in_the_rendezvous_of_the_first_reduce_scatter(patched):
    place = len(patched(checks.started, Scene(switched(2)))[1].history) + 1  # It allocates first.
    waiting, error = patched(checks.reduce_scatter_buffer, Scene(switched(2), {1: {place}}, fatal=True))
    assert waiting == STUCK and "CUDA error in rendezvous" in error and "--disable-custom-all-reduce" in error


def test_a_rendezvous_that_fails_on_every_rank_costs_only_that_path(patched):
    scene = Scene(switched(2), faults=dict.fromkeys(range(2), ("rendezvous",)))
    assert [rank.paths for rank in patched(checks.started_and_summed, scene)] == [{"ca", "fi_ar"}] * 2


PCIE = make_machine(2, p2p=True, name="NVIDIA L40S", compute_capability=(8, 9))
CUSTOM = "vLLM's custom all-reduce"


def race(milliseconds, faults=None):
    """Our kernels take one millisecond."""
    return Scene(PCIE, faults or {}, nccl_milliseconds=5, custom_milliseconds=milliseconds)


def test_between_two_pcie_cards_it_takes_the_sizes_that_it_wins_and_exports_no_tensor(patched):
    ranks = patched(checks.all_reduces_in_a_graph, race(0.5))
    for rank in ranks:
        # Its kernel takes only whole Vectors.
        assert (rank.kernels, rank.late_buffers, rank.paths) == ([{"custom"}, {"nccl"}], 0, set())
        assert rank.bytes_left == 0
    assert f"{CUSTOM} to " in ranks[0].log[-1]


def test_the_split_steps_that_our_kernels_cannot_take_have_it_as_on_stock(patched):
    scene = replace(race(3), config={"parallel_config.enable_dbo": True})
    for rank in patched(checks.all_reduces_of_a_split_step, scene):
        assert rank.kernels == [{"custom"}, {"nccl"}]


def test_ours_keep_the_sizes_that_it_loses(patched):
    for rank in patched(checks.all_reduces_in_a_graph, race(3)):
        assert CUSTOM in rank.racing and rank.kernels == [{"one_shot_bfloat16"}] * 2


@pytest.mark.parametrize(
    ("fault", "step"), [("open_mem_handle", "open its peers' GPU memory"), ("custom_sum", "get right values")]
)
def test_its_failure_on_one_rank_takes_it_out_of_the_race_and_no_more(patched, fault, step):
    scene = race(0.5, {1: {fault}})
    ranks = patched(checks.all_reduces_in_a_graph, scene)
    for rank in ranks:
        assert CUSTOM not in rank.racing and rank.kernels == [{"one_shot_bfloat16"}] * 2
    assert any(f"without {CUSTOM}, because rank 1 could not {step}" in line for line in ranks[0].log)


def test_it_stays_out_where_the_user_turns_it_off(patched):
    for rank in patched(
        checks.started, Scene(PCIE, config={"parallel_config.disable_custom_all_reduce": True})
    ):
        assert rank.plan.backend == "host" and not rank.calls["allocate_shared_buffer_and_handle"]
