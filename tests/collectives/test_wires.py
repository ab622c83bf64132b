"""The packed wire loses no bit, and the int8 wire no more than it says."""

import pytest
import torch

from tests.collectives import autotune, wire_quality, wires
from tests.support import emulator
from tests.support.models import CHAT_MODEL
from tests.support.rigs import Rig
from vllm_overlay.bench.ranks import RankFailed
from vllm_overlay.collectives import reference
from vllm_overlay.collectives.runtime.layout import INBOX_BYTES

HALVES = (torch.bfloat16, torch.float16)
EXACT = {"packed", "packed one-shot"}


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_all_ranks_get_the_references_bits(rig, ranks):
    digests = rig.run(wires.both_wires, ranks)
    assert digests == [digests[0]] * ranks


def test_a_thread_may_take_several_tiles_of_a_chunk(rig):
    rig.run(wires.with_several_tiles_a_thread, 3)


@pytest.mark.parametrize(
    "bug",
    [
        ("wire.cuh", "gaps & 0xf0 * kEach", "gaps & 0xe0 * kEach"),
        ("narrow_wire.cu", "if (header != kVerbatim) Wire::unpack(tile, header);", ""),
        ("narrow_wire.cu", "bare_ ? kVerbatim : load_system", "load_system"),
        ("narrow_wire.cu", "Wire::kLossless && twins_bare[writer]", "bare"),
    ],
    ids=[
        "exponents that do not fit",
        "an owner that does not unpack",
        "a bare row's headers are read",
        "a rank takes the others' rows to be like its own",
    ],
)
def test_that_check_catches_a_planted_bug(bug, tmp_path):
    with pytest.raises(RankFailed, match="values are wrong"):
        Rig(emulator.build(tmp_path, bug)).run(wires.both_wires, 2)


def test_a_pair_may_turn_bare_at_any_turn(rig):
    rig.run(wires.with_a_pair_of_many_turns, 2)


@pytest.mark.parametrize(
    "bug",
    [
        ("packed_pair.cu", "own_fourth = next.at[3], ", ""),
        ("packed_pair.cu", "kHeaderBits = 9", "kHeaderBits = 8"),
        ("packed_pair.cu", "min(bare_from, turn + 2)", "min(bare_from, turn + 1)"),
        ("packed_pair.cu", "compact(own_fourth, verbatim)", "own_fourth"),
        ("mailbox.cuh", "has_tags(peeked, tag())", "true"),
    ],
    ids=[
        "no fourth vectors",
        "large exponents are taken for verbatim tiles",
        "a turn that went packed is read bare",
        "fourth vectors stay in their lanes",
        "a peek that came too early is believed",
    ],
)
def test_the_check_of_a_pair_catches_a_planted_bug(bug, tmp_path):
    with pytest.raises(RankFailed, match=r"values are wrong|collectives of different kinds"):
        Rig(emulator.build(tmp_path, bug)).run(wires.with_a_pair_of_many_turns, 2, 5)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("outlier", [0, 30, 3000])
def test_int8s_error_is_within_the_stated_bound(dtype, outlier):
    parts = torch.randn(4, 500, 32, generator=torch.Generator().manual_seed(outlier))
    parts[0, :, 5] += outlier
    parts = parts.to(dtype)
    summed = reference.all_reduce_in_int8(list(parts.flatten(1))).view(-1, 32)
    errors = (summed.double() - parts.double().sum(0)).abs()
    magnitudes = parts.double().abs().sum((0, 2))[:, None]
    roundings = 3 * torch.finfo(dtype).eps / 2 * parts.double().abs().sum(0)
    assert errors.max() > 0 and (errors <= magnitudes / 125 + roundings).all()
    # Without the rotation, the outlier's neighbours would be off by about 1/440 of it.
    assert errors[:, 6:].square().mean().sqrt() < 0.03 + outlier / 1200


@pytest.mark.parametrize("dtype", HALVES)
def test_a_tile_with_an_infinity_a_nan_or_a_number_near_overflow_travels_exact(dtype):
    tiles = torch.randn(5, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    tiles[:4, 9] = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.finfo(dtype).max])
    arrived = reference.through_int8(tiles.flatten()).view(5, 32)
    assert torch.equal(arrived[:4].view(torch.int16), tiles[:4].view(torch.int16))
    assert not torch.equal(arrived[4], tiles[4])


@pytest.mark.gpu
@pytest.mark.parametrize("model", [CHAT_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_int8_costs_a_trained_model_little(real_gpus, model):
    found, other = real_gpus.run(wire_quality.by_the_kernels, 2, model)
    print(found)
    assert found == other and found["exact"] < found["int8"] <= 1.5 * found["exact"]


@pytest.mark.parametrize(
    ("options", "names", "said"),
    [
        ({}, EXACT, None),
        ({"wire": "int8"}, EXACT | {"int8"}, "int8 has no effect: it was no faster here"),
        ({"wire": "int8", "same_bits": True}, EXACT, "int8 has no effect: VLLM_BATCH_INVARIANT"),
    ],
    ids=["exact", "int8", "batch invariance"],
)
def test_int8_races_only_when_asked(emulated_gpus, options, names, said):
    (found, log), _ = emulated_gpus.run(autotune.with_a_wire, 2, options)
    assert found == names and [said in line for line in log] == ([True] if said else [])


def test_a_rank_takes_under_64_mib_of_the_hosts_memory_and_of_the_gpus(emulated_gpus):
    (staging, landing), _ = emulated_gpus.run(wires.memory_for_large_tensors, 2)
    assert max(staging, landing) + INBOX_BYTES <= 64 << 20


def test_a_server_that_takes_int8_says_so_and_keeps_small_messages_exact(emulated_gpus):
    (table, log), _ = emulated_gpus.run(autotune.with_int8_winning, 2)
    assert table == "two-shot below 1.5 MiB, int8 above"
    assert log == ["The int8 wire is on: large all-reduces are rounded to 8 bits, which changes results."]


def test_a_wire_that_fails_its_self_test_is_left_out_alone(tmp_path):
    rig = Rig(emulator.build(tmp_path, ("wire.cuh", "(1.f / 127)", "(1.f / 150)")))
    (found, log), _ = rig.run(autotune.with_a_wire, 2, {"wire": "int8"})
    assert found == EXACT and log[0].startswith("All ranks go without the int8 wire, because rank 0")
