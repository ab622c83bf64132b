"""Overlap in vLLM's Qwen3.5, which is never compiled, on emulated GPUs."""

import pytest

from tests.overlap import hybrid
from tests.overlap.test_model import A_PIECE, ON, scene

EMBEDDING = "sent sent awaited awaited"
WITH_A_DRAFT_MODELS_INPUT = "sent sent awaited sent awaited sent awaited sent awaited sent awaited awaited"
ORDERS = {
    "text": [EMBEDDING, *[A_PIECE] * 4],
    "images": [A_PIECE] * 4,
    "stage": [A_PIECE] * 4,
    "drafts": [EMBEDDING, A_PIECE, WITH_A_DRAFT_MODELS_INPUT, A_PIECE, A_PIECE],
}


@pytest.fixture(scope="module", autouse=True)
def imported(on_ranks):
    on_ranks.in_parent(hybrid.import_model)


@pytest.mark.parametrize("case", ORDERS)
def test_halves_give_the_whole_steps_values_and_attention_sees_all_of_it(on_ranks, tmp_path, case):
    (log, seen), (_, others) = on_ranks(hybrid.same_in_halves, scene(tmp_path), tmp_path, case)
    assert log == [ON]
    assert seen == others == {37: ([37] * 4, " ".join(ORDERS[case])), 11: ([11] * 4, "")}


@pytest.mark.parametrize("gain", [True, False])
def test_where_it_does_not_pay_the_model_is_left_as_it_was(on_ranks, tmp_path, gain):
    assert on_ranks(hybrid.overlap_in_a_step, scene(tmp_path), tmp_path, gain) == [gain] * 2


def test_an_error_anywhere_fails_the_step_and_leaves_nothing_waiting(on_ranks, tmp_path):
    assert on_ranks(hybrid.with_faults, scene(tmp_path), tmp_path) == [["planted"] * 3] * 2
