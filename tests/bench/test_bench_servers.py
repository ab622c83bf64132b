"""How `bench --serve` starts its servers, and what it keeps when one fails or it is stopped."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.bench.scripted import ScriptedServers
from tests.support.packaging import CHECKOUT
from vllm_overlay.bench import ranks, server, server_pool, serving, serving_report
from vllm_overlay.machine.model import Gpu, Machine

STOPPED_AT_STOCK = """
import sys
from tests.bench.scripted import ScriptedServers
from vllm_overlay.bench.dummy_servers import DummyServers
from vllm_overlay.cli.main import main
DummyServers.here = lambda _: ScriptedServers({"overlay": "none", "stock": "hangs"})
sys.exit(main(["bench", "--serve", "--json", "--no-together"]))
"""

ROUTER_CLUSTERS = """
from vllm.model_executor.layers.fused_moe.router import bf16x3_router_gemm_sm90 as router
from vllm_overlay.bench import worker
kernel = router._SM90_BF16X3_ROUTER_GEMM_KERNEL
for _ in "before", "after":
    print(max(kernel.dispatch(num_tokens=n, K=3072, E=8, num_sms=16).split_k for n in range(1, 4097)))
    worker.narrow_router_clusters()
"""


AT_THE_GATES = """
import os, pathlib, sys, time
gates = pathlib.Path(os.environ["POOL_GATES"])
for gate in "join", "load", "calibrate", "serve":
    print("before", gate)
    if gate == sys.argv[1]:
        time.sleep(600)
    (gates / f"{gate}.1").touch()
    while not (gates / gate).exists():
        time.sleep(0.01)
time.sleep(600)
"""


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """Starts a server for each name, which hangs before the gate of that name, if there is one."""
    monkeypatch.setattr(server_pool, "VLLM", (sys.executable, "-c", AT_THE_GATES))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda._get_nvml_device_index", int)

    def start(names, logs, progress=print):
        members = {name: server_pool.Member(Path(name), 1) for name in names}
        return server_pool.start(members, tmp_path, logs.__setitem__, "", progress, 3, calibrate_alone=True)

    return start


def report_of(faults, timeout=60, logs=None):
    servers = ScriptedServers(faults)
    servers.timeout = timeout
    serving.Benchmark(servers, print, logs).run(True)
    assert all(server.process.poll() is not None for server in servers.started)
    return serving_report.report(servers)


def measured(row):
    return {key for key, value in row.items() if key.endswith("_s") and value is not None}


def test_a_failed_server_costs_only_its_own_figures_and_says_why(tmp_path):
    faults = {"overlay": "none", "stock": "none", "limit": "dies decoding", "int8": "dies starting"}
    report = report_of(faults | {"dbo": "refuses dbo", "tuned": "none"}, logs=tmp_path)
    exact, int8, *too_long = report["first_token"]
    assert measured(int8) == {"stock_s", "best_stock_s", "limit_s", "tuned_s"}
    assert measured(exact) == measured(int8) | {"overlay_s"}
    assert exact["best_stock_s"] == min(exact["stock_s"], exact["tuned_s"])
    assert [measured(row) for row in too_long] == [set(), set()]
    assert [measured(row) for row in report["decode"]] == [{"overlay_tokens_per_s", "stock_tokens_per_s"}] * 2

    failures = {entry["server"]: entry["why"] for entry in report["failures"]}
    assert failures.keys() == {"moe-2-limit", "moe-2-int8"}
    assert failures["moe-2-limit"].endswith("From its log:\n  torch.OutOfMemoryError: CUDA out of memory")
    assert failures["moe-2-int8"].startswith("It exited with status 1 as it started.")
    left_out = {entry["server"]: entry["what"] for entry in report["left_out"]}
    assert left_out["moe-2-dbo"] == "vLLM refuses dual batch overlap with hybrid models."
    assert "2000 tokens" in left_out["moe-2-stock"] and "The context is 1000" in left_out["moe-2-stock"]
    assert "too few experts" in (tmp_path / "moe-2-int8.log").read_text()


def test_stocks_best_is_unknown_when_a_server_that_might_have_won_never_starts():
    report = report_of({"stock": "none", "dbo": "hangs", "tuned": "none"}, timeout=4)
    assert measured(report["first_token"][0]) == {"stock_s", "tuned_s"}
    [failure] = report["failures"]
    assert failure["server"] == "moe-2-dbo" and "not ready within 4 s" in failure["why"]


@pytest.mark.parametrize("gate", ["join", "calibrate"])
def test_a_server_that_hangs_before_a_gate_is_ended_and_the_others_go_on(pool, gate):
    logs = {}
    with pool([gate, "sound"], logs) as servers:
        assert [each.process.poll() for each in servers.values()] == [-signal.SIGTERM, None]
    assert (
        serving._telling_lines(logs[gate])[0] == "TimeoutError: it was not ready within 3 s, and was ended."
    )
    assert logs["sound"].endswith("before serve\n")


def test_logs_are_kept_when_it_is_stopped_at_a_gate(pool):
    logs = {}
    with pytest.raises(SystemExit), pool(["sound"], logs, progress=sys.exit):
        pass
    assert "before load" in logs["sound"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_servers_and_prints_what_was_measured(number):
    with subprocess.Popen(
        [sys.executable, "-c", STOPPED_AT_STOCK],
        cwd=CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as bench:
        assert any("wave 2 of 2" in line for line in bench.stderr)
        process = psutil.Process(bench.pid)
        while not (servers := process.children()):
            time.sleep(0.05)
        time.sleep(0.3)
        bench.send_signal(number)
        report = json.loads(bench.stdout.read())
        assert bench.wait(60) == 128 + number
    assert not any(server.is_running() for server in servers)
    assert measured(report["decode"][0]) == {"overlay_tokens_per_s"}
    assert report["failures"] == [{"server": "moe-2-stock", "why": "The benchmark was stopped first."}]


@pytest.mark.parametrize(("count", "gpus", "share"), [(2, 1, "48"), (3, 1, "24"), (6, 1, "12"), (6, 2, "24")])
def test_ranks_get_only_shares_of_a_gpu_at_which_cublas_is_right(count, gpus, share):
    assert ranks.gpu_share(count, gpus) == {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": share}


def test_on_a_shared_gpu_vllms_router_takes_no_cluster_of_over_two_sms():
    output = subprocess.check_output([sys.executable, "-c", ROUTER_CLUSTERS], text=True)
    assert output.splitlines()[-2:] == ["8", "2"]


def test_no_port_is_given_twice_or_is_one_that_linux_hands_out(monkeypatch):
    ours = server.free_port()
    assert ours < 32768
    monkeypatch.setattr(server, "_PORTS", [ours] * 100)
    with pytest.raises(server.ServerFailed, match="no free port"):
        server.free_port()


def test_mps_and_its_clients_get_the_visible_gpus_by_uuid(tmp_path, monkeypatch):
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" > {tmp_path}/seen\n')
    control.chmod(0o755)
    gpus = tuple(Gpu(index=index, uuid=f"GPU-{index}abc") for index in range(4))
    monkeypatch.setattr(ranks, "read_machine", lambda: Machine(gpus=gpus))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 1,GPU-2a")
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    with ranks.mps() as variables:
        seen = (tmp_path / "seen").read_text().strip()
    assert variables["CUDA_VISIBLE_DEVICES"] == seen == "GPU-3abc,GPU-1abc,GPU-2abc"


def test_the_plan_has_a_line_for_each_kind_of_group():
    plans = ("8 ranks: host", "the dcp group of ranks [0, 1]: NCCL", "the dcp group of ranks [2, 3]: NCCL")
    tp, *dcp = (f"(Worker pid=1) INFO vllm-overlay plan for {plan}\n" for plan in plans)
    assert serving.plans_in("".join([tp, *dcp])) == f"host\n{plans[1]}"
    assert (serving.plans_in(tp), serving.plans_in(dcp[1]), serving.plans_in("")) == ("host", plans[2], None)
