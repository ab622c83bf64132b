"""The kill matrix and the hangs, on real vLLM servers at TP=2.

The scenarios run side by side in a few lanes. A lane keeps its port, so each start is also the next
start after the scenario before it.
"""

import os
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pytest

from tests.supervision import matrix
from tests.supervision.rig import Rig, environment_with, is_alive, wait_for
from tests.supervision.zygote import Zygote
from tests.support.server import CPU_ENVIRONMENT, free_port

pytestmark = pytest.mark.server
LANES = 4


def patience(rig, port):
    """Each of these lasts longer than the timeout, ours and vLLM's."""
    with rig.serve(port, env={"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "3"}, impatient=True) as subject:
        server = subject.server
        answer = server.greedy_tokens([5, 6, 7], 2)
        compiles = [("fault_in_next_step", how, 1) for how in ("compile", "run a compiler")]
        for fault in [("slow_next_step",), *compiles]:
            subject.call(*fault)
            started = time.monotonic()
            assert server.greedy_tokens([5, 6, 7], 2) == answer
            assert time.monotonic() - started > rig.hang_timeout

        assert server.post("/sleep", {}).status == 200
        subject.call("long_errand")
        time.sleep(rig.hang_timeout * 1.25)
        assert server.get("/health").status == 200
        assert server.post("/wake_up", {}).status == 200
        assert server.greedy_tokens([5, 6, 7], 2) == answer

        assert subject.metric("vllm_overlay_plan_info") == ['{path="upstream"} 1.0']
        assert subject.metric("vllm_overlay_communication_timeouts_total") == ["0.0"]
        assert subject.metric("vllm_overlay_requests_failed_alone_total") == ["0.0"]
        subject.call("fail_a_request_alone")
        assert subject.metric("vllm_overlay_requests_failed_alone_total") == ["1.0"]

        subject.keep_busy()
        os.killpg(subject.front_end.pid, signal.SIGSTOP)  # As Ctrl-Z or `docker pause` does.
        time.sleep(rig.hang_timeout * 1.25)
        os.killpg(subject.front_end.pid, signal.SIGCONT)
        assert server.greedy_tokens([5, 6, 7], 2)
        assert server.get("/health").status == 200


def idle_engine_core_stopped_and_front_end_kept(rig, port):
    with rig.serve(port, env={"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1"}, impatient=True) as subject:
        ranks = [subject.find(f"Worker_TP{rank}") for rank in (0, 1)]
        subject.find("EngineCore").suspend()
        stopped_at = time.monotonic()
        subject.wait_until_unhealthy(rig.hang_timeout + matrix.NOTICE_SECONDS)
        assert time.monotonic() - stopped_at > rig.hang_timeout - 2
        wait_for(lambda: not any(map(is_alive, ranks)), 10, "the ranks to end")
        time.sleep(16)
        assert subject.server.get("/health").status == 503
        subject.front_end.terminate()
        status, last_line = subject.wait_until_gone(time.monotonic())
        assert status == 1
        assert "The engine core" in last_line
        assert "is stopped" in last_line


SCENARIOS = {
    "front-end-killed-spawned": partial(matrix.front_end_killed, spawn=True),
    "patience": patience,
    "idle-engine-core-stopped": idle_engine_core_stopped_and_front_end_kept,
    **{name: scenario for name, scenario in matrix.KILLS.items() if name != "front-end-killed"},
    "rank-1-terminated": partial(
        matrix.process_killed, title="Worker_TP1", name="Rank 1", number=signal.SIGTERM
    ),
    "warden-killed": partial(matrix.process_killed, title="warden", name="The warden"),
    "tracker-killed": partial(matrix.process_killed, title="resource_tracker", name="resource tracker"),
    # With that variable set, even to 0, the CPU back end lets engines share a NUMA node.
    "coordinator-killed": lambda rig, port: matrix.process_killed(
        *(rig, port, "-tp", "1", "-dp", "2", "--api-server-count", "1"),
        env={"VLLM_CPU_SIM_MULTI_NUMA": "0"},
        title="DPCoordinator",
        name="The data-parallel coordinator",
    ),
    "rank-1-fails-to-start": partial(
        matrix.start_fails, env={"RANK_1_AT_START": "raises"}, expected=("Rank 1 ", "fallen off the bus")
    ),
    "front-end-fails-to-start": lambda rig, port: matrix.start_fails(
        rig, port, "--max-model-len", "200000", expected=("overlay: The front end (", "is greater than")
    ),
    "ctrl-c-while-starting": partial(
        matrix.start_is_interrupted, send=os.killpg, number=signal.SIGINT, expected_status=130
    ),
    "front-end-killed-while-starting": partial(
        matrix.start_is_interrupted, send=os.kill, number=signal.SIGKILL, expected_status=-signal.SIGKILL
    ),
    "rank-1-deadlocked": partial(
        matrix.step_fails, fault="deadlock", rank=1, expected=("overlay: Rank 1 (", "in deadlock"), timeouts=1
    ),
    "rank-1-raises": partial(
        matrix.step_fails, fault="raise", rank=1, expected=("Rank 1 ", "uncorrectable memory"), timeouts=0
    ),
    "kernel-gives-up": partial(
        matrix.step_fails, fault="give up on rank 0", rank=1, expected=("Rank 0 did not answer",), timeouts=1
    ),
    # Without that variable the CPU back end gives a lone rank a process of its own, unlike a GPU.
    "lone-rank-deadlocked": lambda rig, port: matrix.step_fails(
        *(rig, port, "-tp", "1"),
        env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        fault="deadlock",
        rank=0,
        expected=("Rank 0 ", "in deadlock"),
        timeouts=0,
    ),
}


@pytest.fixture(scope="module")
def scenario_outcomes(request, tmp_path_factory):
    chosen = [item.callspec.id for item in request.session.items if "scenario_outcomes" in item.fixturenames]
    environment = environment_with(CPU_ENVIRONMENT)
    zygote = Zygote(environment)
    rig = Rig(tmp_path_factory.mktemp("servers"), environment, zygote=zygote)
    futures = {name: Future() for name in chosen}
    waiting = iter(chosen)

    def lane():
        port = free_port()
        for name in waiting:
            try:
                futures[name].set_result(SCENARIOS[name](rig, port))
            except BaseException as error:
                futures[name].set_exception(error)

    with ThreadPoolExecutor(LANES) as pool:
        for _ in range(LANES):
            pool.submit(lane)
        yield futures
    zygote.close()


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(scenario_outcomes, name):
    scenario_outcomes[name].result()
