"""Ranks that are Ray actors: they are checked, given a status table, and watched from the engine core."""

import contextlib
import os
import socket
import threading
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from vllm import envs

from vllm_overlay import settings
from vllm_overlay.supervision import status_table
from vllm_overlay.supervision.hooks import progress
from vllm_overlay.supervision.hosts import identity
from vllm_overlay.supervision.hosts.relay import Mirror, Relay
from vllm_overlay.supervision.watch import TICK_SECONDS
from vllm_overlay.worker.front_end import use_address

_LAST_LOOK_SECONDS = 1.0


class RayRanks:
    """The engine core's side. The patched executor makes one once its actors exist, before they start."""

    def __init__(self, executor: Any) -> None:
        handles, environ = executor.ray_worker_handles, executor.driver_env_vars
        self._relays: dict[int, Any] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._relay, name="OverlayRelay", daemon=True)
        if identity.HOSTS_DIFFER in settings.read_settings().preflight_skip:
            return
        _refuse_other_versions(handles)

        here = ray.get_runtime_context().get_node_id()
        others = sorted({handle.node_id for handle in handles} - {here})
        tables = dict.fromkeys([here, *others], "")
        if progress.ranks_are_watched():
            tables[here] = status_table.current().address
            tables |= self._start_relays(others, executor._build_runtime_env())
        ray.get(
            [
                it.actor.__ray_call__.remote(_begin, it.rank, environ, tables[it.node_id], bool(others))
                for it in handles
            ]
        )

    def close(self) -> None:
        """Ends the watch. Call it before the ranks are killed, or their deaths are taken for the cause."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(2 * _LAST_LOOK_SECONDS)
        progress.killing_ranks()
        for relay in self._relays.values():
            ray.kill(relay)

    def _start_relays(self, nodes: list[str], runtime_env: dict[str, Any]) -> dict[str, str]:
        """Starts one on each node, and returns the addresses of their tables."""
        if not nodes:
            return {}
        timeout = settings.hang_timeout(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)
        for number, node in enumerate(nodes, 1):
            place = NodeAffinitySchedulingStrategy(node, soft=False)
            actor: Any = ray.remote(Relay)
            options = actor.options(num_cpus=0, scheduling_strategy=place, runtime_env=runtime_env)
            self._relays[number] = options.remote(number, timeout)
        addresses = ray.get([relay.address.remote() for relay in self._relays.values()])
        self._mirror = Mirror(status_table.current().address, timeout)
        self._thread.start()
        return dict(zip(nodes, addresses, strict=True))

    def _relay(self) -> None:
        asked: dict[Any, int] = {}
        last = False
        while not last:
            last = self._closing.wait(TICK_SECONDS)
            with contextlib.suppress(OSError):
                records = self._mirror.records()
                for node in self._relays.keys() - asked.values():
                    asked[self._relays[node].exchange.remote([it for it in records if it.node != node])] = (
                        node
                    )
                patience = _LAST_LOOK_SECONDS if last else TICK_SECONDS
                for answer in ray.wait(list(asked), num_returns=len(asked), timeout=patience)[0]:
                    self._take(asked.pop(answer), answer)

    def _take(self, node: int, answer: Any) -> None:
        try:
            self._mirror.copy(ray.get(answer))
        except ray.exceptions.ActorDiedError:
            self._mirror.lose(node)
        except ray.exceptions.RayError:
            pass  # It may pass. If not, the node's heartbeats stand still, which is a stall.


def _refuse_other_versions(handles: list[Any]) -> None:
    # Being nested, this travels as code, and so also runs where the overlay is not installed.
    def describe(_: object) -> tuple[str, str | None]:
        import socket

        import vllm

        try:
            from vllm_overlay.supervision.hosts.identity import version
        except ImportError:
            return socket.gethostname(), None
        return socket.gethostname(), version() if hasattr(vllm, "_require_whole") else None

    for host, theirs in ray.get([handle.actor.__ray_call__.remote(describe) for handle in handles]):
        if theirs != identity.version():
            raise identity.HostsDiffer(identity.unlike_versions(host, theirs))


def _begin(worker: Any, rank: int, driver_environ: dict[str, str], table: str, several_hosts: bool) -> None:
    """Runs in a rank's actor, and starts its heartbeat."""
    os.environ.update(driver_environ | dict(os.environ) | {status_table.ADDRESS_VARIABLE: table})
    if several_hosts:
        use_address(ray.util.get_node_ip_address())
    host = socket.gethostname() if several_hosts else ""
    progress.rank_started(worker._init_kwargs["vllm_config"], rank, host)
