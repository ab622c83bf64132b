"""Peer access that is only claimed is proved before NCCL, or anything else, relies on it."""

import json

from tests.peers import checks
from tests.peers.workers import Scene, hopper
from tests.support.fake_nvml import make_machine

PCIE = make_machine(2, p2p=True)
LOST = {"FAKE_PEERS": json.dumps({"1,0": "lost"})}
NVL = {"NCCL_P2P_LEVEL": "NVL"}


def test_stores_that_are_lost_keep_everything_off_that_path(stock, patched):
    scene = Scene(PCIE, variables=LOST | {"NCCL_P2P_LEVEL": "SYS"})
    for rank in stock(checks.started, scene):
        assert rank.paths == {"ca"} and rank.nccl_saw[0] == {"NCCL_P2P_LEVEL": "SYS"}
    ranks = patched(checks.started_and_summed, scene)
    for rank in ranks:
        assert (rank.plan.path, rank.plan.peer_islands, rank.paths) == ("host", (), set())
        assert rank.nccl_saw and all(variables == NVL for variables in rank.nccl_saw)
    assert any("From GPU 1 to GPU 0: the stores did not arrive" in line for line in ranks[0].log)


def test_a_failed_pcie_pair_leaves_the_nvlinks_to_nccl_and_to_us(patched):
    scene = Scene(hopper(4, islands=[(0, 1), (2, 3)]), variables={"FAKE_PEERS": json.dumps({"2,1": "lost"})})
    for rank in patched(checks.started_and_summed, scene):
        assert rank.nccl_saw[0] == NVL and rank.plan.peer_islands == ((0, 1), (2, 3))
        assert rank.probes == ["0,2 0,3 1,2 1,3 2,0 2,1 3,0 3,1"]


def test_pipeline_stages_are_probed_too(patched):
    config = {"parallel_config.tensor_parallel_size": 1, "parallel_config.pipeline_parallel_size": 2}
    for rank in patched(checks.nccl_variables, Scene(PCIE, variables=LOST, config=config)):
        assert rank and all(variables == NVL for variables in rank)


def test_nccl_that_has_started_too_early_to_be_restrained_is_refused(patched):
    scene = Scene(PCIE, variables=LOST | {"VLLM_OVERLAY_ALLREDUCE": "nccl"})
    for error in patched(checks.start_again_with_split_groups, scene):
        assert error.startswith("OverlayError") and "Unset that variable, or set NCCL_P2P_LEVEL=NVL" in error
