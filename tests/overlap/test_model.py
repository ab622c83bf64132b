"""Overlap through vLLM's real compiler and cache, on emulated GPUs."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.overlap import model
from tests.support.fake_nvml import make_machine
from tests.worker.ranks import Scene
from vllm_overlay.bench.ranks import RankFailed
from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.autotune.table import Table
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.overlap.calibration import Choice, break_even, worth_trying

ON = "vllm-overlay overlap: on from 12 tokens; a layer ran 1.25 times as fast"
A_PIECE = "sent sent awaited sent awaited sent awaited awaited"
"""Each half's collective is under way before the other half waits for its own."""


def scene(cache, **variables):
    ours = {"VLLM_OVERLAY_ALLREDUCE": "host", "VLLM_CACHE_ROOT": str(cache)}
    return Scene(make_machine(2), variables=ours | variables)


def test_halves_give_the_whole_steps_values_at_the_first_start_and_the_second(on_ranks, tmp_path):
    for cached in (False, True):
        first, other = on_ranks(model.same_in_halves, scene(tmp_path), "inductor")
        orders = dict.fromkeys((64, 37, 13), " ".join([A_PIECE] * 3)) | {11: ""}
        assert first == ([ON], cached, orders) and other == ([], cached, orders)


@pytest.mark.parametrize(
    ("gain", "variables", "reason"),
    [
        (False, {}, "at 64 tokens it took 1.10 times as long"),
        (True, {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT is set"),
    ],
)
def test_it_stays_off_and_says_why(on_ranks, tmp_path, gain, variables, reason):
    (log, _, orders), _ = on_ranks(model.same_in_halves, scene(tmp_path, **variables), "eager", gain)
    assert log == [f"vllm-overlay overlap: off, since {reason}"] and set(orders.values()) == {""}


@pytest.mark.parametrize("in_second_half", [False, True])
def test_an_error_in_one_half_fails_the_step_and_leaves_nothing_waiting(on_ranks, tmp_path, in_second_half):
    assert on_ranks(model.with_a_fault, scene(tmp_path), in_second_half) == ["planted"] * 2


def test_the_check_at_start_up_catches_wrong_values(on_ranks, tmp_path):
    (choice, [line]), (other, _) = on_ranks(model.with_the_halves_swapped, scene(tmp_path))
    assert choice is other is None and "off, since 32 of 32 tokens got other values" in line


def test_it_stays_off_on_all_ranks_where_one_has_no_room(on_ranks, tmp_path):
    off = "vllm-overlay overlap: off, since the KV cache leaves too little memory for a step's halves"
    assert on_ranks(model.with_a_full_gpu, scene(tmp_path)) == [(None, [off]), (None, [])]


def test_it_is_tried_on_no_more_tokens_than_the_requests_can_hold(on_ranks, tmp_path):
    (log, _, orders), _ = on_ranks(model.same_in_halves, scene(tmp_path), "eager", True, 40)
    assert log == [ON.replace("12", "15")] and orders[40]


@pytest.mark.parametrize(
    ("requests", "context", "draft_slots", "tokens"),
    [
        (4, 256, 0, 1024),
        (1, 1000, 0, 1000),
        (256, 4096, 0, 2048),
        (256, 4096, 1, 1792),
        (2048, 4096, 1, 1024),
    ],
)
def test_the_largest_step_is_that_of_vllms_profile_run(requests, context, draft_slots, tokens):
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_batched_tokens=2048, max_num_seqs=requests),
        model_config=SimpleNamespace(max_model_len=context),
        speculative_config=draft_slots and SimpleNamespace(max_num_new_slots_for_drafting=draft_slots),
    )
    assert model.steps.largest_step(config) == tokens


@pytest.mark.parametrize(
    ("failing", "while_timed"), [((0,), False), ((0, 1), True)], ids=["one rank at once", "all ranks later"]
)
def test_a_failure_while_it_is_tried_costs_only_overlap(on_ranks, tmp_path, failing, while_timed):
    log, _ = on_ranks(model.with_a_fault_at_start_up, scene(tmp_path), failing, while_timed)
    assert log[-1] == "vllm-overlay overlap: off, since rank 0 could not time a piece of the model: planted"


@pytest.mark.parametrize(("failing", "stuck"), [((0,), False), ((0, 1), True)], ids=["ours", "nccl"])
def test_a_failure_that_leaves_a_collective_waiting_stops_the_start(on_ranks, tmp_path, failing, stuck):
    with pytest.raises(
        RankFailed, match=r"could not time a piece of the model: planted\. Set VLLM_OVERLAY_OVERLAP"
    ):
        impatient = scene(tmp_path, VLLM_OVERLAY_HANG_TIMEOUT="6")
        on_ranks(model.with_a_fault_at_start_up, impatient, failing, True, stuck)


@pytest.mark.parametrize(
    ("savings", "tokens"),
    [
        ({4096: 900, 2048: -300}, 2560),
        ({4096: 900, 2048: 100, 1024: -700}, 1920),
        ({4096: 0, 2048: -300}, 4096),
        ({512: 90, 256: 10}, 256),
    ],
)
def test_it_pays_from_between_the_timed_sizes_and_never_below_them(savings, tokens):
    assert break_even(savings) == tokens


def test_halves_take_a_lossy_wire_only_if_the_table_does():
    small, exact = Algorithm("small", print), Algorithm("exact", print, for_large_tensors=True)
    lossy = Algorithm("lossy", print, for_large_tensors=True, count_wrong=print)
    assert worth_trying([small, exact, lossy], Table((9,), (small, exact)), {}, 1 << 20) == [exact]
    assert worth_trying([small, exact, lossy], Table((9,), (small, lossy)), {}, 1 << 20) == [exact, lossy]
    assert not worth_trying([small, exact, lossy], Table((9,), (small, lossy)), {}, 1 << 19)


@pytest.mark.parametrize(
    ("kept_at", "packs_from"), [((2, 8, 24), 2), ((8, 24), 8), ((2, 24), None), ((2, 8), None)]
)
def test_halves_of_20_mib_pack_only_from_the_size_at_which_autotune_let_them(kept_at, packs_from):
    plain = Algorithm("plain", print)
    narrow, wide = (
        Algorithm("packed", print, grid, for_large_tensors=True, narrow_wire=True) for grid in (2, 8)
    )
    timings = {mib << 20: {plain: 2} | ({wide: 1} if mib in kept_at else {}) for mib in (2, 8, 24)}
    host = HostCommunicator(mock.Mock())
    host.tables["all_reduce"] = table = Table((), (plain,))
    found = worth_trying([plain, narrow], table, timings, 20 << 20)
    assert len(found) == bool(packs_from)
    for each in found:
        with host.detoured(print, each):
            assert str(host.tables["all_reduce"]) == f"plain below {packs_from} MiB, packed above"
        assert f"9 tokens by packed in halves from {packs_from} MiB;" in str(Choice(9, each, 1.2))
