"""Ranks that are Ray actors: on the GPU on one host, and on the CPU on two."""

import contextlib
import importlib.util
import time
from pathlib import Path

import psutil
import pytest

from tests.hosts import ray_node
from tests.hosts.network import why_no_hosts
from tests.hosts.pair import FLAGS, HANG_TIMEOUT, PORT, PROMPT, Pair, preflight_environment, save_model
from tests.library import on_gpu
from tests.supervision.matrix import NOTICE_SECONDS, assert_requests_failed
from tests.supervision.rig import START_SECONDS, Rig, is_alive, wait_for
from tests.supervision.zygote import Zygote
from tests.support.server import free_port
from vllm_overlay.patching.stock import stock_copy

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray: pip install ray")
RAY = ("--distributed-executor-backend", "ray")


def actors(subject):
    """The ranks' processes, in order. They are Ray's children, and not the server's."""
    reply = subject.server.post("/collective_rpc", {"method": "process_id"})
    return [psutil.Process(int(pid)) for pid in reply.json()["results"]]


def assert_ends(subject, ranks, *words, seconds=NOTICE_SECONDS):
    subject.wait_until_unhealthy(seconds)
    subject.processes.update(ranks)
    status, last_line = subject.wait_until_gone(time.monotonic())
    assert status == 1
    assert all(each in last_line for each in words), last_line


@pytest.mark.gpu
def test_on_one_host_our_kernels_run_and_a_stalled_rank_is_named(tmp_path):
    environment = on_gpu.environment(tmp_path)
    rig = Rig(tmp_path, environment, (*on_gpu.FLAGS, *RAY), hang_timeout=20)
    with (
        ray_node.running(environment, "127.0.0.1", gpus=2) as cluster,
        rig.serve(free_port(), env=cluster, impatient=True) as subject,
    ):
        assert subject.metric("vllm_overlay_plan_info") == ['{path="host"} 1.0']
        subject.call("start_trace")
        subject.server.greedy_tokens(PROMPT, 4)
        on_gpu.assert_ours_ran(
            subject.server.post("/collective_rpc", {"method": "stop_trace"}).json()["results"]
        )
        ranks, _ = actors(subject), subject.keep_busy()
        subject.call("fault_in_next_step", "deadlock", 1)
        assert_ends(subject, ranks, "vllm-overlay: Rank 1 ", seconds=20 + NOTICE_SECONDS)


@pytest.fixture(scope="module")
def pair_of_nodes(tmp_path_factory):
    if reason := why_no_hosts():
        pytest.skip(reason)
    environment = preflight_environment() | ray_node.VARIABLES
    zygote, model = Zygote(environment), save_model(tmp_path_factory.mktemp("model"))

    def run(scenario, stock_follower=False):
        with Pair(zygote, environment, model) as pair, pair.hosts[0].thread() as on_the_head:
            head, follower = pair.hosts
            theirs = dict(environment)
            if stock_follower:
                theirs["PYTHONPATH"] += f":{stock_copy(pair.folder / 'stock').root}"
            cluster = pair.enter_context(ray_node.running(environment, head.address, 1, prefix=head.prefix))
            pair.enter_context(
                ray_node.running(theirs, follower.address, 1, cluster["RAY_ADDRESS"], follower.prefix)
            )
            words = [str(model), "--port", str(PORT), "-pp", "2", *RAY, *FLAGS]
            subject = pair.start(0, words, cluster, "tests.hosts.ray_on_cpu:serve")
            with pair.showing_logs():
                on_the_head.submit(scenario, subject).result()

    with contextlib.closing(zygote):
        yield run


@pytest.mark.server
def test_on_another_host_a_compile_is_no_hang_and_a_stopped_rank_is_named(pair_of_nodes):
    def scenario(subject):
        subject.server.wait_until_ready(START_SECONDS)
        tokens, ranks = subject.server.greedy_tokens(PROMPT, 8), actors(subject)
        subject.call("fault_in_next_step", "hold the GIL", 1)
        assert subject.server.greedy_tokens(PROMPT, 8) == tokens
        requests = subject.keep_busy()
        ranks[1].suspend()
        words = (f"Rank 1 on gpu-b (pid {ranks[1].pid}) made no progress", "is stopped")
        try:
            assert_ends(subject, ranks, *words, seconds=HANG_TIMEOUT + NOTICE_SECONDS)
        finally:
            if is_alive(ranks[1]):
                ranks[1].kill()
        assert_requests_failed(requests)

    pair_of_nodes(scenario)


@pytest.mark.server
def test_a_stopped_rank_on_the_front_ends_host_leaves_no_file(pair_of_nodes):
    def scenario(subject):
        subject.server.wait_until_ready(START_SECONDS)
        ranks, _ = actors(subject), subject.keep_busy()
        subject.call("hold_open", "/dev/shm/psm_rank", 0)
        # Each host has a /dev/shm of its own, and Ray's process there outlives the server.
        segment = Path(f"/proc/{ranks[0].ppid()}/root/dev/shm/psm_rank")
        assert segment.exists()
        subject.files.add(segment)
        ranks[0].suspend()
        assert_ends(subject, ranks, "Rank 0 ", "is stopped", seconds=HANG_TIMEOUT + NOTICE_SECONDS)

    pair_of_nodes(scenario)


@pytest.mark.server
def test_a_rank_killed_on_another_host_is_named(pair_of_nodes):
    def scenario(subject):
        subject.server.wait_until_ready(START_SECONDS)
        ranks, _ = actors(subject), subject.keep_busy()
        ranks[1].kill()
        assert_ends(subject, ranks, f"Rank 1 on gpu-b (pid {ranks[1].pid}) died")

    pair_of_nodes(scenario)


@pytest.mark.server
def test_an_unpatched_host_is_refused_by_name(pair_of_nodes):
    def scenario(subject):
        assert wait_for(subject.server.process.poll, START_SECONDS, "the refusal") == 1
        assert "gpu-b runs vLLM unpatched" in subject.server.log.splitlines()[-1]

    pair_of_nodes(scenario, stock_follower=True)
