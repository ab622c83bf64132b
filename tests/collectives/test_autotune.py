"""The host communicator is kept only where it is right and faster, and all ranks agree on that."""

import pytest

from tests.collectives import autotune
from tests.support import emulator
from tests.support.rigs import Rig


def test_alignment_and_strides_never_change_the_algorithm(rig):
    rig.run(autotune.awkward_tensors, 3)


def test_the_slowest_ranks_times_make_one_table_for_all(emulated_gpus):
    (table, taken), other = emulated_gpus.run(autotune.against_a_baseline, 2, True)
    assert other == (table, taken)
    assert taken and not table.choose(2048).is_baseline and table.choose(2049).is_baseline


def test_a_faster_nccl_gets_every_size(emulated_gpus):
    for table, taken in emulated_gpus.run(autotune.against_a_baseline, 2, False):
        assert str(table) == "NCCL at every size" and not taken


def test_a_restart_takes_the_same_algorithms_until_the_machine_or_the_file_changes(emulated_gpus, tmp_path):
    def start(baseline_takes, version="1", **link):
        """Whether NCCL got every size, and the log. Our kernels take 1 ms, and need a lead of 5%."""
        (tables, log), other = emulated_gpus.run(
            autotune.restarted, 2, tmp_path, baseline_takes, version, link
        )
        assert other == (tables, [])
        return str(tables["all_reduce"]) == "NCCL at every size", log

    assert start(0.9) == (True, [])
    [file] = (tmp_path / "0/timings").iterdir()
    assert start(1.2) == (True, [])
    assert start(1.2, version="2") == start(1.2, pcie_width=4) == (False, [])
    file.write_bytes(file.read_bytes()[:-40])
    assert start(1.2) == (False, [])
    nccl_alone, [line] = start(0.6)
    assert nccl_alone and "again: 2 KiB by NCCL took 1200 µs, and now takes 600" in line
    assert start(0.8) == (True, [])


@pytest.mark.parametrize(("gigabytes_a_second", "ranks"), [(0.4, 8), (1.5, 2), (1.5, 8), (25, 2)])
def test_prefill_goes_to_whichever_is_faster_however_slow_the_link(emulated_gpus, gigabytes_a_second, ranks):
    for lead, winner in ((1.2, "pipelined"), (0.9, "NCCL")):
        table, seconds = emulated_gpus.run(autotune.on_a_link, 2, gigabytes_a_second, ranks, lead)[0]
        assert table.choose(40 << 20).name == winner and seconds < 4
        assert not table.choose(2048).is_baseline


@pytest.mark.parametrize("fallback", [True, False], ids=["beside NCCL", "alone"])
@pytest.mark.parametrize(
    ("at_2", "at_8", "at_24", "table"),
    [
        ([1.04], [1.04], [1.04], "packed at every size"),
        ([1.06, 1.06], [1], [1], "duplex below 8 MiB, packed above"),
        ([1], [1], [1.06, 1.06], "packed to 8 MiB, duplex above"),
        ([1.5, 1], [1.5, 1], [1.5, 1], "packed at every size"),
    ],
    ids=["within the bound", "past it when small", "past it when large", "past it once, by noise"],
)
def test_packing_takes_a_size_only_if_data_that_do_not_pack_lose_at_most_5_percent(
    emulated_gpus, fallback, at_2, at_8, at_24, table
):
    unpackable = {2: at_2, 8: at_8, 24: at_24}
    assert emulated_gpus.run(autotune.with_data_that_do_not_pack, 2, unpackable, fallback) == [table] * 2


def test_a_wide_models_all_reduce_is_timed_at_the_largest_size_too(emulated_gpus):
    assert emulated_gpus.run(autotune.with_a_wide_model, 2) == [[2048, 8192]] * 2


def test_the_servers_own_sizes_and_algorithms_join_the_race_within_their_limits(emulated_gpus):
    timed, table = emulated_gpus.run(autotune.with_extras, 2)[0]
    assert timed == {256: True, 640: True, 1000: True, 2048: False}
    assert table == "custom to 1000 B, two-shot above"


def test_a_pause_on_the_host_leaves_no_size_untimed(emulated_gpus):
    sizes, _ = emulated_gpus.run(autotune.on_a_clock, 2, 5, 0.3)[0]
    assert len(sizes) == 16


def test_ranks_that_take_turns_on_a_gpu_are_not_timed_for_long(emulated_gpus):
    sizes, seconds = emulated_gpus.run(autotune.on_a_clock, 2, 30_000, 0)[0]
    assert len(sizes) == 2 and seconds < 2


def test_no_rank_calls_nccl_after_another_has_failed(emulated_gpus):
    healthy, failed = emulated_gpus.run(autotune.out_of_memory_while_timing, 2)
    assert healthy == failed and set(failed) == {256}


HOST_METHODS = {"one-shot", "two-shot", "staggered", "duplex", "copy engine", "pipelined", "packed"}
PEER_METHODS = {"peer one-shot", "peer two-shot"}


def test_islands_add_their_algorithms_to_the_race(rig):
    for methods, _ in rig.run(autotune.with_islands, 4, None):
        assert methods == HOST_METHODS | PEER_METHODS | {"peer islands"}


def test_one_order_of_summing_rules_out_the_islands_sum(emulated_gpus):
    for methods, _ in emulated_gpus.run(autotune.with_islands, 4, None, True):
        assert methods == HOST_METHODS | PEER_METHODS


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ((autotune.with_islands, 4, 2), "rank 2 could not open"),
        ((autotune.with_lost_peer_stores, 4), "could not get right"),
    ],
    ids=["a failed open", "lost stores"],
)
def test_peer_memory_that_fails_leaves_the_host_path(emulated_gpus, check, cause):
    results = emulated_gpus.run(*check)
    assert [methods for methods, _ in results] == [HOST_METHODS] * 4
    [line] = [line for _, log in results for line in log]
    assert line.startswith("All ranks go without mailboxes in peer memory") and cause in line


@pytest.mark.parametrize(
    ("winner", "serves", "lost"),
    [
        ("pipelined/8", ("pipelined/8",), None),
        ("pipelined/32", ("two-shot/0",), "the algorithms for large tensors"),
        ("one-shot/600", None, "the host all-reduce"),
    ],
)
def test_the_setting_that_won_the_timing_is_checked(emulated_gpus, winner, serves, lost):
    (table, log), other = emulated_gpus.run(autotune.with_a_wrong_winner, 2, winner)
    assert table == serves and other == (serves, [])
    why = f"rank 1 could not get right values at the sizes of serving: 1 values of all_reduce by {winner}"
    assert log == ([f"All ranks go without {lost}, because {why} were wrong in round 1"] if lost else [])


def test_a_wrong_duplex_kernel_costs_only_itself(emulated_gpus):
    (methods, [line]), other = emulated_gpus.run(autotune.with_a_wrong_duplex, 2)
    assert methods == HOST_METHODS - {"duplex"} | {"packed one-shot"} and other == (methods, [])
    assert line.startswith("All ranks go without the duplex kernels, because rank 1 could not get right")


def test_duplex_is_timed_with_every_setting_at_the_sizes_that_it_is_for(emulated_gpus):
    assert emulated_gpus.run(autotune.with_a_late_winner, 2) == ["duplex/2"] * 2


def test_timings_that_cannot_be_kept_cost_only_a_warning(emulated_gpus, tmp_path):
    (tmp_path / "file").touch()
    (started, [line]), other = emulated_gpus.run(autotune.without_a_cache, 2, tmp_path / "file")
    assert started and other == (True, []) and "Set VLLM_OVERLAY_CACHE" in line


def assert_all_went_without(results, cause):
    assert [result[:3] for result in results] == [(False, 0, True)] * len(results)
    [line] = [line for *_, log in results for line in log]
    assert line.startswith("All ranks go without the host all-reduce, because rank ") and cause in line


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("cudaHostRegister", "rank 1 could not pin the shared memory: cudaHostRegister failed"),
        ("cuModuleLoadData", "rank 1 could not load the kernels: cuModuleLoadData failed"),
    ],
)
def test_a_failure_on_one_rank_frees_everything_on_all(emulated_gpus, function, cause):
    assert_all_went_without(emulated_gpus.run(autotune.with_a_failure, 3, 1, function), cause)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "if (used(length)) store_system",
            "if (used(length) && group_.rank) store_system",
            "did not answer within 5 s",
        ),
        (
            "(value.low & 1) == tag && (value.high & 1) == tag",
            "value.low & 1 || sent_ > 1",
            "could not get right",
        ),
    ],
    ids=["lost writes", "stale reads"],
)
def test_the_self_test_refuses_a_machine_with(old, new, cause, tmp_path):
    rig = Rig(emulator.build(tmp_path, ("mailbox.cuh", old, new)))
    assert_all_went_without(rig.run(autotune.with_a_failure, 2, None, None), cause)


def test_under_overlap_an_unfused_norm_stays_on_the_compute_stream(emulated_gpus):
    """On the other stream it would hold up the next all-reduce, and wait for a GEMM to free its SMs."""
    assert emulated_gpus.run(autotune.unfused_norm_on_a_detour, 2) == [([2], 1)] * 2
