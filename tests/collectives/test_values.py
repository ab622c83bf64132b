"""The kernels against plain torch, on real processes: in the emulator, and under `make test-gpu` on a GPU."""

from dataclasses import replace

import pytest
import torch

from tests.collectives import soak, soak_streams, values
from tests.support import emulator
from tests.support.rigs import Rig
from vllm_overlay.bench.ranks import RankFailed


@pytest.mark.parametrize(
    ("memory", "ranks"),
    [*(("host", n) for n in range(2, 9)), ("peer", 2), ("peer", 5), ("islands", 3), ("islands", 6)],
)
def test_all_ranks_get_the_same_right_bits(rig, memory, ranks):
    digests = rig.run(values.everything, ranks, memory)
    assert digests == [digests[0]] * ranks


def test_slots_are_reused_safely_under_random_interleavings(emulated_gpus):
    emulated_gpus.run(values.slot_reuse, 3, 150, 60)


@pytest.mark.parametrize(
    "bug",
    [
        ("kSlots = 2", "kSlots = 1"),
        (" && (value.high & 1) == tag", ""),
        ("sent_ += used(length)", "sent_ += 1"),
    ],
    ids=["one slot", "half of a Vector unchecked", "one count for all lanes"],
)
def test_that_check_catches_a_planted_bug(bug, tmp_path):
    rig = Rig(emulator.build(tmp_path, ("mailbox.cuh", *bug)))
    with pytest.raises(RankFailed, match=r"values are wrong|did not answer|different kinds"):
        rig.run(values.slot_reuse, 3, 150, 3)


def test_the_duplex_kernels_largest_grids_stay_within_the_inbox(rig):
    rig.run(values.largest_duplex_grids, 2)


def test_the_pipelined_kernel_reuses_its_slots_safely(rig):
    rig.run(values.pipelined_slot_reuse, 3, 60)


@pytest.mark.parametrize(
    "bug",
    [("kPipelineSlots = 2", "kPipelineSlots = 1"), ("fence_system();  // releases", ";  //")],
    ids=["one slot", "no fence"],
)
def test_that_check_catches_a_bug_planted_in_the_pipelined_kernel(bug, tmp_path):
    with pytest.raises(RankFailed, match="values are wrong"):
        Rig(emulator.build(tmp_path, ("pipeline.cuh", *bug))).run(values.pipelined_slot_reuse, 3, 60)


@pytest.mark.gpu
def test_turings_code_gives_the_same_bits(real_gpus):
    assert real_gpus.run(values.everything_as_turing, 2) == real_gpus.run(values.everything, 2, "host")


@pytest.mark.gpu
def test_a_rank_can_be_a_cpu_so_nothing_leans_on_a_shared_cache(emulated_gpus):
    replace(emulated_gpus, real_ranks=range(1)).run(values.everything, 2, "host")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_short_soak_across_the_counters_wrap(real_gpus, ranks):
    count = 100_000 if real_gpus.mps or torch.cuda.device_count() >= ranks else 1000
    for checked, wrong, wrapped, made in real_gpus.run(soak.soak, ranks, count):
        assert (checked, wrong, wrapped) == (count, 0, True)
        assert len(made) == (10 if ranks == 2 else 9) and min(made.values()) >= count // 500


@pytest.mark.gpu
def test_the_soak_sees_a_wrong_value_in_a_graph_and_one_on_a_stream(real_gpus):
    assert [found[:3] for found in real_gpus.run(soak.soak, 2, 1000, True)] == [(1000, 2, True)] * 2


def test_a_short_soak_of_the_norms_and_wires_finds_only_the_planted_value(rig):
    calls = 8 if rig.emulator else 1000
    for made, wrong in rig.run(soak_streams.soak, 2, calls, True):
        assert list(made.values()) == [calls] * 10 and wrong == 1


@pytest.mark.gpu
def test_calls_keep_their_order_across_streams(real_gpus):
    real_gpus.run(values.two_streams, 2)


@pytest.mark.gpu
def test_a_successor_starts_only_once_the_sums_are_stored(real_gpus):
    real_gpus.run(values.read_by_an_eager_successor, 2)
