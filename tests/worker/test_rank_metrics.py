"""From a rank's start, with the real autotune and the real pynvml, to the samples of /metrics."""

from types import SimpleNamespace

import pytest
import torch

from tests.supervision.fake_link import FakeLinks
from tests.supervision.rig import wait_for
from tests.supervision.scraping import samples
from tests.support.fake_nvml import make_machine, uuid_of
from tests.worker.ranks import Scene
from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.autotune.speedups import speedups
from vllm_overlay.collectives.autotune.table import make_table

SPEEDUP = "vllm_overlay_all_reduce_speedup_ratio"


def start_serving(rank, int8_wins=False):
    from vllm_overlay.supervision import status_table
    from vllm_overlay.worker import startup

    status_table._table = status_table.StatusTable(status_table.create().address)
    FakeLinks(make_machine(2, pcie_width=8)).install()
    if host := rank.overlay.host:
        # On the fake GPU's clock each of our kernels takes a millisecond, and NCCL no time at all.
        for times in host.timings["all_reduce"].values():
            times.update({each: 2500.0 for each in times if each.is_baseline})
        if int8_wins:
            int8 = Algorithm("int8", print, count_wrong=print)
            nccl = next(each for each in times if each.is_baseline)
            host.timings["all_reduce"][8 << 20] = {int8: 1000.0, nccl: 2500.0}
        host.tables["all_reduce"] = make_table(host.timings["all_reduce"])
    startup.begin_serving(SimpleNamespace(get_model=torch.nn.Module))
    wait_for(lambda: status_table.current().mine.link, 30, "the link")
    return samples()


def without_and_with_int8_and_overlap(rank):
    from vllm_overlay.overlap.calibration import Choice

    plain = start_serving(rank)
    choice = Choice(from_tokens=2048, algorithm=None, speed_up=1.2)
    rank.overlay.overlap = SimpleNamespace(choice=choice, start=lambda *_: None)
    return plain, start_serving(rank, int8_wins=True)


def test_a_rank_reports_what_autotune_timed_and_chose_and_its_own_gpus_link(on_ranks):
    scene = Scene(make_machine(2), "another")
    for number, (seen, later) in enumerate(on_ranks(without_and_with_int8_and_overlap, scene)):
        assert [each["vllm_overlay_overlap_from_tokens"][()] for each in (seen, later)] == [0, 2048]
        assert [list(each["vllm_overlay_wire_info"]) for each in (seen, later)] == [[("exact",)], [("int8",)]]
        assert set(seen[SPEEDUP].values()) == {2.5}
        assert seen["vllm_overlay_nccl_fallback"] == {(): 0}
        assert seen["vllm_overlay_pcie_link_start_width"] == {(uuid_of(number),): 8}


@pytest.mark.parametrize(
    ("scene", "fell_back"),
    [
        (Scene(make_machine(2), failures={1: {"cudaHostRegister": 1}}), 1),
        (Scene(make_machine(2), variables_of_last_rank={"VLLM_OVERLAY_ALLREDUCE": "misspelt"}), 1),
        (Scene(make_machine(2, compute_capability=(7, 0))), 0),
    ],
)
def test_nccl_counts_as_a_fall_back_only_after_a_failure(on_ranks, scene, fell_back):
    for seen in on_ranks(start_serving, scene):
        assert seen["vllm_overlay_nccl_fallback"] == {(): fell_back}
        assert SPEEDUP not in seen


def test_the_speed_up_is_that_of_the_choice_and_not_of_the_fastest():
    ours, nccl = Algorithm("ours", print), Algorithm("NCCL", print, is_fallback=True, is_baseline=True)
    timings = {64: {ours: 5, nccl: 20}, 128: {ours: 19.9, nccl: 20}, 256: {ours: 30, nccl: 20}}
    assert speedups(timings, make_table(timings)) == {"64": 4, "128": 1, "256": 1}
    crowded = dict.fromkeys(range(64, 256), timings[64])
    assert speedups(crowded, make_table(crowded)) == {"64": 4, "128": 4}
    untimed = {64: {ours: 5}}
    assert speedups(untimed, make_table(untimed)) == {}
