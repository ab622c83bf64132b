"""`bench --serve` asks only for servers that vLLM takes and that the machine holds."""

import json
import math
import subprocess
import sys

import pytest

from tests.support.packaging import CHECKOUT
from vllm_overlay.bench import serving, workloads
from vllm_overlay.bench.dummy_servers import DummyServers, Room
from vllm_overlay.bench.trial import Selection
from vllm_overlay.errors import OverlayError
from vllm_overlay.utils.sizes import GIB

H200 = Room(1, 139 * GIB, 128 * GIB)
NARROWED = {"sides": ["overlay"], "ranks": [2, 8], "layers": 3, "prompts": [100], "requests": [256]}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What vLLM makes of each server of the default run, and of a narrowed one."""
    folder = tmp_path_factory.mktemp("workloads")
    command = [sys.executable, "-m", "tests.bench.with_vllm", folder, "{}", json.dumps(NARROWED)]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "seen.json").read_text())


def test_vllm_takes_every_server_in_the_layout_that_its_name_says(seen):
    layouts = {
        name.rpartition("-")[0]: (*each["layout"], each["context_parallel"], each["expert_parallel"])
        for name, each in seen[0].items()
    }
    assert layouts == {
        "hybrid-2": (2, 1, 1, False),
        "dense-2": (2, 1, 1, False),
        "moe-8": (8, 1, 1, True),
        "hybrid-draft-2": (2, 1, 1, False),
        "dense-dcp-8": (8, 1, 2, False),
        "moe-dp-4": (1, 4, 1, True),
        "moe-no-ep-8": (8, 1, 1, False),
        "moe-eager-2": (2, 1, 1, False),
    }
    assert not any(each["flashinfer_fusion"] or each["jit_warmup"] for each in seen[0].values())


def test_every_side_accepts_two_of_three_drafts_in_a_graph(seen):
    for side in ("overlay", "stock", "limit"):
        each = seen[0][f"hybrid-draft-2-{side}"]
        assert each["acceptance"] == [1, 1, 0] and {4, 32} <= set(each["graphs"])


def test_stock_gets_its_overlap_wherever_vllm_allows_it(seen):
    assert {name: each["dbo"] for name, each in seen[0].items() if each["dbo"]} == dict.fromkeys(
        ("dense-2-dbo", "moe-no-ep-8-dbo"), "all-reduce-overlap"
    )
    hybrid, moe = (seen[0][name]["dbo_refusal"] for name in ("hybrid-2-overlay", "moe-8-overlay"))
    assert serving._DBO_REFUSED.search(hybrid)[1] == "dual batch overlap with hybrid models"
    assert "Microbatching currently only supports" in moe


def test_the_planned_weights_are_vllms_and_the_cache_holds_the_load(seen):
    sized = {name: each for run in seen for name, each in run.items() if name.endswith("overlay")}
    assert len(sized) == 17
    for run in seen:
        for name in sized.keys() & run.keys():
            assert run[name]["weights_over_planned"] == pytest.approx(1, abs=0.03), name
            assert run[name]["cache_used"] < 0.97 and not run[name]["notes"], name


def waves(room, together=True, **selection):
    planned = DummyServers(Selection(**selection), room).waves(together)
    return [[trial.name for trial in wave] for wave in planned]


@pytest.mark.parametrize(
    ("room", "together", "sizes"),
    [
        (H200, True, [5, 1]),
        (H200, False, [1] * 6),
        (Room(1, 78 * GIB, 128 * GIB), True, [3, 3]),
        (Room(2, 78 * GIB, 128 * GIB), True, [6]),
        (Room(2, 78 * GIB, 24 * GIB), True, [2, 2, 2]),
    ],
)
def test_servers_start_together_as_far_as_the_gpus_and_the_host_hold_them(room, together, sizes):
    assert [len(wave) for wave in waves(room, together, workloads=["dense"])] == sizes


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 8), (2, 2), (3, 2), (6, 4), (16, 8)])
def test_on_several_gpus_ranks_share_none_unless_asked(gpus, ranks):
    room = Room(gpus, math.inf, math.inf)
    assert waves(room, workloads=["moe"], sides=["stock"]) == [[f"moe-{ranks}-stock"]]
    assert waves(room, workloads=["moe"], sides=["stock"], ranks=[8]) == [["moe-8-stock"]]


def test_a_side_with_nothing_to_time_is_not_started():
    assert waves(H200, workloads=["dense"], prompts=[]) == [
        ["dense-2-overlay", "dense-2-stock", "dense-2-limit"]
    ]
    assert waves(H200, workloads=["moe-dp"], requests=[]) == []


def test_a_server_that_cannot_fit_costs_only_itself():
    room, selection = Room(2, 15 * GIB, 64 * GIB), {"sides": ["stock"]}
    assert waves(room, workloads=["hybrid", "dense"], **selection) == [["dense-2-stock"]]
    alone = DummyServers(Selection(["hybrid"], **selection), room)
    with pytest.raises(OverlayError, match=r"hybrid-2-stock: It needs 1\d\.\d+ GiB .* 15 GiB free.*--layers"):
        serving.Benchmark(alone, print).run(True)


@pytest.mark.parametrize(
    ("workload", "overlap"), [("dense-dcp", "off"), ("moe", None), ("hybrid-draft", None)]
)
def test_overlap_is_off_only_for_many_sharers_that_read_no_prompt(tmp_path, workload, overlap):
    servers = DummyServers(Selection([workload], ["overlay"]), H200)
    [trial] = servers.trials
    assert servers.member(trial, tmp_path).variables.get("VLLM_OVERLAY_OVERLAP") == overlap


def test_context_parallelism_gets_one_size_of_graph():
    [workload] = workloads.choose(Selection(["dense-dcp"], requests=[1, 32]), 1)
    assert " --cudagraph-capture-sizes 32 --" in " ".join(workload.flags)


def test_each_server_has_its_own_cache_and_only_ours_have_our_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY_WIRE", "int8")
    servers = DummyServers(Selection(["moe-no-ep"]), H200)
    variables = {trial.side.name: servers.member(trial, tmp_path).variables for trial in servers.trials}
    assert len({each["VLLM_CACHE_ROOT"] for each in variables.values()}) == 6
    wires = {side: each["VLLM_OVERLAY_WIRE"] for side, each in variables.items()}
    assert wires == {"overlay": "exact", "int8": "int8"} | dict.fromkeys(("stock", "limit", "dbo", "tuned"))
    sms_of_a_rank = 14
    assert int(variables["dbo"]["VLLM_DBO_COMM_SMS"]) < sms_of_a_rank
    assert int(variables["tuned"]["NCCL_MIN_NCHANNELS"]) == int(variables["tuned"]["NCCL_MAX_CTAS"]) == 12
