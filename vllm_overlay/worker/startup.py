"""The order of a start, from `vllm serve` to the first step. The patches call each step.

In the front end:

 1. `integration.guard.require_whole` refuses a half-patched vLLM as it is imported.
 2. `preflight.hooks.check_command` runs doctor's checks, before vLLM looks for a device.
 3. `worker.front_end.supervised` starts the supervisor and the reaper, and meets the other hosts.
 4. `fit.hooks.before_load.check` sizes the model without its weights.

`LLM` and `AsyncLLM` take `worker.library.check` for 2 and `front_end.supervised_client` for 3, and skip 4.

In the engine core and each rank:

 5. `supervision.hooks.progress.rank_started` starts the heartbeat.
 6. `worker.startup.check_peer_access` discovers the GPUs, before NCCL fixes its P2P level.
 7. `worker.startup.join_group` makes the plan, which rules vLLM's own all-reduces in or out.
 8. `worker.startup.start_group` tests and times our kernels beside NCCL. vLLM then loads the weights.
 9. `fit.hooks.after_load.sizing_cache` stands round the memory profile, in which vLLM compiles.
10. `worker.startup.compile_factors` keys the compile cache.
11. `worker.startup.begin_serving` follows the warm-up. It times overlap and shortens the kernels' deadline.

From then on, `state.check` holds back every step's results until it has seen that no kernel gave up.
"""

from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_overlay import settings
from vllm_overlay.fingerprint import fingerprint
from vllm_overlay.p2p.hooks import before_nccl
from vllm_overlay.p2p.hooks.discovery import discover_server
from vllm_overlay.supervision import status_table
from vllm_overlay.worker import metrics
from vllm_overlay.worker.group import Group, TensorParallelGroup
from vllm_overlay.worker.state import state

_SHARE_OF_HANG_TIMEOUT = 0.9
"""A waiting kernel knows best whom it waits for, so it speaks before the supervisor does."""


def check_peer_access(config: VllmConfig) -> None:
    if current_platform.is_cuda():
        state.gates.latest = before_nccl.check_peer_access(config)


def discover_without_worker(config: VllmConfig) -> None:
    """Takes the place of that step where no worker makes the groups, as in the weight cache or a script.

    It probes nothing, refuses nothing and leaves NCCL alone.
    """
    found = state.gates.discovery
    if current_platform.is_cuda() and not (found and found.by_worker):
        state.gates.latest = discover_server(config, by_worker=False)


def join_group(communicator: Any, stateless: bool) -> Group | None:
    """Plans the group of a CudaCommunicator. Stateless groups change their members, and get no plan."""
    kind = communicator.unique_name.split(":")[0]
    planned = communicator.world_size > 1 and not stateless
    return state.join(kind, communicator) if planned and current_platform.is_cuda() else None


def start_group(group: Group, pynccl: Any) -> None:
    """Makes what the plan allows, before memory is profiled and outside the pools that sleep discards."""
    group.start(pynccl)
    if isinstance(group, TensorParallelGroup):
        group.upstream.flashinfer.start()
        status_table.current().publish(plan=group.plan.backend)


def compile_factors() -> dict[str, object]:
    """What changes a graph: our code and the plan. Operators choose their algorithms, so timings do not."""
    # This registers the operators. vLLM needs the key before it reads any cache, whereas a graph from the
    # cache runs no pass and traces no model, which would import them otherwise.
    from vllm_overlay.collectives.hooks import fused_norm, minimax_rms_norm  # noqa: F401

    factors: dict[str, object] = {"code": fingerprint(), "peer_memory": state.gates.peer_memory()}
    if isinstance(group := state.groups.get("tp"), TensorParallelGroup):
        # A graph with FlashInfer's fused all-reduces asserts that their workspace exists.
        factors["tp"] = [
            group.host is not None,
            group.fuses_norm,
            group.overlap is not None,
            group.upstream.multicast,
            *group.upstream.flashinfer.backends,
        ]
    return factors


def begin_serving(worker: Any = None) -> None:
    """Replaces the long deadline of start-up with that of serving. Overlap needs the worker's model."""
    for group in state.groups.values():
        if group.host:
            timeout = settings.hang_timeout(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)
            group.host.abort_state.set_deadline(timeout * _SHARE_OF_HANG_TIMEOUT)
        if worker and isinstance(group, TensorParallelGroup):
            group.start_overlap(worker)
    state.check()
    metrics.publish(state.groups)
