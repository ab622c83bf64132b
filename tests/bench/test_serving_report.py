"""The JSON, table and plot of `bench --serve`, from made-up figures."""

import math
from xml.etree import ElementTree

import pytest

from tests.compatibility.surface import RECORD, nodes
from vllm_overlay.bench import all_reduce, profile, serving_plot, serving_report, serving_tables
from vllm_overlay.bench.dummy_servers import DummyServers, Room
from vllm_overlay.bench.trial import Selection

SPEEDS = {"overlay": 1.25, "stock": 1, "limit": 2, "int8": 1.6, "dbo": 1.1, "tuned": 0.8}
KERNELS = {"gemm": (1, 3000)}


@pytest.fixture
def report():
    servers = DummyServers(Selection(), Room(1, math.inf, math.inf))
    for trial in servers.trials:
        side, trial.finished = trial.side.name, True
        trial.first_token = {length: length / 8000 / SPEEDS[side] for length in trial.case.prompts}
        trial.decode = {requests: 100 * requests * SPEEDS[side] for requests in trial.requests}
        trial.facts = {"nccl_transports": ["SHM"], f"{side}_kernels": profile.costliest(KERNELS)}
        trial.facts[f"{side}_step_ms"] = profile.step_milliseconds(KERNELS)
    whole = all_reduce.describe_run([8]) | serving_report.report(servers)
    whole["machine"] |= {"gpus": ["<b> & </svg>"], "pcie_widths": [16]}
    return whole


def test_the_default_run_has_every_key_of_the_last_release(report):
    lines = (RECORD / "bench.txt").read_text().splitlines()
    recorded = {line.partition(": ")[2] for line in lines if line.startswith("bench --serve")}
    assert recorded and not recorded - {path for path, _ in nodes(report)}
    assert [(row["ranks"], row["requests"]) for row in report["rows"]] == [(8, 1), (8, 4), (8, 32)]


def test_a_first_token_row_for_each_wire_has_stocks_best(report):
    keys = ("workload", "wire", "overlay_s", "stock_s", "best_stock_s", "limit_s", "best_stock")
    rows = [tuple(map(row.get, keys)) for row in report["first_token"] if row["prompt_tokens"] == 8000]
    assert rows[:4] == [
        ("hybrid", "exact", 0.8, 1, 1, 0.5, "stock"),
        ("hybrid", "int8", 0.625, 1, 1, 0.5, "stock"),
        ("dense", "exact", 0.8, 1, 1 / 1.1, 0.5, "dbo"),
        ("dense", "int8", 0.625, 1, 1 / 1.1, 0.5, "dbo"),
    ]


def test_stock_has_no_best_unless_it_was_timed_as_it_comes():
    servers = DummyServers(Selection(["dense"], ["tuned"], prompts=[500]), Room(1, math.inf, math.inf))
    servers.trials[0].first_token, servers.trials[0].finished = {500: 1.0}, True
    [row] = serving_report.report(servers)["first_token"]
    assert (row["tuned_s"], row["best_stock_s"]) == (1.0, None)


def test_decode_rows_count_drafts_and_the_requests_of_all_replicas(report):
    rows = {(row["workload"], row["requests"], row["draft_tokens"]) for row in report["decode"]}
    assert {
        ("hybrid", 32, 0),
        ("hybrid", 1, 3),
        ("hybrid", 8, 3),
        ("dense-dcp", 1, 0),
        ("moe-dp", 4, 0),
    } < rows
    assert len(rows) == len(report["decode"])


def test_the_table_gives_speed_ups_and_says_what_is_missing(report, capsys):
    report["decode"][0]["stock_tokens_per_s"] = report["decode"][1]["limit_tokens_per_s"] = None
    report["failures"] = [{"server": "hybrid-2-stock", "why": "[bold]:smile:"}]
    serving_tables.show(report)
    text = " ".join(capsys.readouterr().out.replace("\N{MULTIPLICATION SIGN}", "x").split())
    assert "dense 2 8000 int8 1.000 1.10x 1.60x 2.00x" in text
    assert "hybrid 2 1 0 - 125.0 200.0 hybrid 2 32 0 3200.0 1.25x -" in text
    assert "moe, 8 ranks sharing a GPU" in text and "hybrid-2-stock failed. [bold]:smile:" in text


def test_the_plot_has_both_panels_for_the_three_workloads_and_bars_to_scale(report):
    for row in report["decode"]:
        row["stock_tokens_per_s"] = None if row["workload"] == "moe" else row["stock_tokens_per_s"]
    svg = ElementTree.fromstring(serving_plot.draw(report))
    texts = list(svg.itertext())
    assert [text for text in texts if " ranks: " in text] == [
        f"{case} ranks: {kind}"
        for case in ("hybrid, 2", "dense, 2", "moe, 8")
        for kind in ("first token", "decode")
    ]
    assert texts.count("not measured beside stock") == 1 and "(<b> & </svg>)" in "".join(texts)
    bars = [each for each in svg if each.tag.endswith("rect")][5:9]
    assert [int(bar.get("height")) / 80 for bar in bars] == [1, 1.25, 2, 1.6]
