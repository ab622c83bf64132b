"""`bench --serve --extend`, on the committed report."""

import copy
import json

import pytest

from tests.bench.scripted import ScriptedServers
from tests.support.packaging import CHECKOUT
from vllm_overlay.bench import all_reduce, earlier_report, serving_report
from vllm_overlay.bench.dummy_servers import DummyServers, Room
from vllm_overlay.bench.trial import Selection
from vllm_overlay.cli.main import main

EARLIER = json.loads((CHECKOUT / "benchmarks/results/serve.json").read_text(encoding="utf-8"))
ROWS = ("first_token", "decode", "groups", "rows", "eager_rows")


@pytest.fixture
def extend(tmp_path, monkeypatch, capsys):
    """Times a scripted `moe` at 2 ranks. Gives the status, what was printed, and the servers that started."""

    def run(content, name="earlier.json"):
        servers = ScriptedServers({"overlay": "none"})
        monkeypatch.setattr(DummyServers, "here", lambda _: servers)
        monkeypatch.setattr("vllm_overlay.cli.bench._STOP_SIGNALS", ())
        monkeypatch.setattr(
            all_reduce,
            "describe_run",
            lambda _: {key: EARLIER[key] for key in ("date", "version", "machine")},
        )
        (tmp_path / "earlier.json").write_bytes(content)
        status = main(["bench", "--serve", "--json", "--extend", str(tmp_path / name)])
        return status, capsys.readouterr(), servers.started

    return run


def test_other_workloads_are_kept_and_one_that_is_timed_again_is_replaced_whole(extend):
    status, printed, _ = extend(json.dumps(EARLIER).encode("utf-16"))
    once = json.loads(printed.out)
    assert status == 0 and once["shared_gpu"]
    assert all(once[key][: len(EARLIER[key])] == EARLIER[key] for key in ROWS)
    assert [len(once[key]) - len(EARLIER[key]) for key in ROWS] == [2, 2, 1, 2, 0]

    stale = copy.deepcopy(once)
    stale["first_token"].append(once["first_token"][-1] | {"prompt_tokens": 7})
    stale["failures"].append({"server": "moe-2-tuned", "why": "It died."})
    twice = json.loads(extend(json.dumps(stale).encode())[1].out)
    assert [len(twice[key]) for key in ROWS] == [len(once[key]) for key in ROWS]
    assert twice["failures"] == EARLIER["failures"]


def test_a_workload_that_is_timed_again_without_decoding_keeps_no_earlier_rate():
    servers = DummyServers(Selection(["moe"], layers=4, requests=()), Room(1, 1 << 40, 1 << 40))
    report = earlier_report.extended(EARLIER, serving_report.report(servers), servers.trials)
    assert EARLIER["rows"] and report["rows"] == [] and report["layers"] == 4
    assert report["eager_rows"] == EARLIER["eager_rows"]


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("", "earlier.json", "is not what `bench --serve --json` prints"),
        ([], "earlier.json", "is not what"),
        (EARLIER | {"decode": [{}]}, "earlier.json", "is not what"),
        (EARLIER | {"version": "0.1.0"}, "earlier.json", "another version: 0.1.0"),
        (EARLIER | {"machine": {"gpus": ["RTX 3090"] * 2}}, "earlier.json", "GPUs: RTX 3090, RTX 3090"),
        (EARLIER | {"model": "mine"}, "earlier.json", "another model: mine"),
        (EARLIER, "absent.json", "No such file"),
    ],
    ids=["empty", "a list", "a damaged row", "version", "GPUs", "model", "absent"],
)
def test_a_report_that_cannot_be_extended_is_refused_before_any_server_starts(extend, content, name, words):
    status, printed, started = extend(b"" if content == "" else json.dumps(content).encode(), name)
    assert (status, printed.out, started) == (2, "", []) and words in printed.err
