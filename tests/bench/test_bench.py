import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from vllm_overlay.bench import plot, serving_plot, tables
from vllm_overlay.cli import bench as command
from vllm_overlay.cli.launch.gpu import why_no_gpu
from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.autotune.table import make_table
from vllm_overlay.preflight.flags import spellings


def bench(*arguments):
    command = [sys.executable, "-m", "vllm_overlay", "bench", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--ranks", "9"], "--ranks"),
        (["--sizes", "3"], "'3'"),
        (["--sizes", "1000MiB"], "256 MiB"),
        (["--plot", "/no/such/folder/a.svg"], "folder that you can write to"),
        (["--serve", "--ranks", "3"], "2, 4 or 8"),
        (["--layers", "4"], "need --serve"),
        (["a/model"], "A model needs --serve"),
        (["--serve", "--workloads", "sparse"], "moe-no-ep"),
        (["--serve", "--prompts", "8k"], "'8k' is not a whole number from 1 to 1000000"),
        (["--serve", "--logs", "/no/such/folder"], "folder that you can write to"),
        (["--serve", "a/model", "-tp", "2", "--layers", "4"], "do not go with a/model"),
    ],
)
def test_bad_arguments_are_named(arguments, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert named in capsys.readouterr().err


def test_vllms_flags_pass_through_in_order_and_none_is_taken_for_ours():
    words = ["a/model", "-tp", "2", "--seed", "1", "-cc.mode=0", "--speculative-config", '{"a": 1}', "-O3"]
    arguments, passed = command._parse(["--serve", *words[:3], "--json", "--prompts", "9", *words[3:]])
    assert (passed, arguments.json, arguments.prompts) == (words, True, [9])
    ours = command._parser()._option_string_actions.keys() - {"-h", "--help"}
    assert not [flag for flag in spellings() if any(own.startswith(flag) for own in ours)]


@pytest.mark.skipif(not why_no_gpu(), reason="this machine has a GPU")
@pytest.mark.parametrize("arguments", [[], ["--serve"]])
def test_without_a_gpu_it_says_so(arguments):
    result = bench("--json", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert "found no GPU" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.gpu
def test_the_json_has_a_row_for_each_size():
    result = bench("--json", "--ranks", "3", "--sizes", "2", "6KiB")
    if "nvidia-cuda-mps-control" in result.stderr:
        pytest.skip("needs three GPUs, or MPS")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [(row["ranks"], row["bytes"]) for row in report["rows"]] == [(3, 2), (3, 6144)]
    assert report["groups"][0]["nccl_transports"] == ["SHM"]


RESULTS = Path(__file__).parents[2] / "benchmarks/results"


@pytest.mark.parametrize(("name", "draw"), [("allreduce", plot.draw), ("serve", serving_plot.draw)])
def test_the_committed_plot_is_that_of_the_committed_run(name, draw):
    report = json.loads((RESULTS / f"{name}.json").read_text())
    assert draw(report) == (RESULTS / f"{name}.svg").read_text(encoding="utf-8")


def test_a_gpus_name_stays_text_in_the_plot():
    report = json.loads((RESULTS / "allreduce.json").read_text())
    report["machine"]["gpus"] = ["<b> & </svg>"]
    assert "(<b> & </svg>)" in "".join(ElementTree.fromstring(plot.draw(report)).itertext())


def test_the_table_says_what_a_server_takes_and_that_the_gpu_was_shared(capsys):
    report = json.loads((RESULTS / "allreduce.json").read_text())
    row = {
        "ranks": 2,
        "bytes": 6144,
        "overlay_us": 4,
        "nccl_us": 10,
        "algorithm": "pipelined",
        "method": "wide",
    }
    tables.show(report | {"rows": [row | {"chosen": True}, row | {"chosen": False}]})
    text = " ".join(capsys.readouterr().out.split())
    assert (
        "2 6 KiB 4.0 10.0 2.50 pipelined 2 6 KiB 4.0 10.0 2.50 NCCL" in text and "ranks sharing a GPU" in text
    )


def test_a_size_at_which_only_nccl_was_timed_is_compared_with_our_nearest_algorithm():
    from vllm_overlay.bench import rows

    small, large = Algorithm("one-shot", print), Algorithm("pipelined", print, 8)
    nccl = Algorithm("NCCL", print, is_fallback=True, is_baseline=True)
    timings = {1 << 10: {small: 90, nccl: 9}, 1 << 19: {nccl: 99}, 1 << 20: {large: 300, nccl: 200}}
    host = SimpleNamespace(tables={"all_reduce": make_table(timings)}, timings={"all_reduce": timings})
    assert rows._our_algorithm(host, "all_reduce", 1 << 19) == (
        large,
        {"algorithm": "pipelined", "method": "wide", "chosen": False},
    )


@pytest.mark.gpu
def test_one_island_of_eight_is_compared_with_lamports_kernel():
    result = bench("--json", "--ranks", "8", "--island-size", "8", "--sizes", "6KiB")
    if "nvidia-cuda-mps-control" in result.stderr:
        pytest.skip("needs eight GPUs, or MPS")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    if not report["groups"][0]["shared_gpu"] and "peer" not in str(report["groups"][0]["plan"]):
        pytest.skip("these GPUs have no peer access")
    rows = [row for row in report["other_rows"] if row["collective"] == "qk_norm_lamport"]
    print(rows)
    assert [row["tokens"] for row in rows] == [1, 4, 32]
