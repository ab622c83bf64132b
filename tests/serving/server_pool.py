"""The benchmark's pool of GPU servers, with the tests' worker, and the logs printed."""

from contextlib import contextmanager
from dataclasses import replace

from tests.support.server import Server, path_with_tests
from vllm_overlay.bench import server_pool
from vllm_overlay.bench.server_pool import Member
from vllm_overlay.settings import cache_folder

__all__ = ["Member", "start"]

# Kernels then compile as they are needed. All of a MoE router's take over a minute, at every start.
_FLAGS = ("--kernel-config.enable_jit_warmup=false",)


@contextmanager
def start(members, folder):
    """The servers time our kernels afresh, but share the compiled ones with every other test."""
    (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (folder / "cache").mkdir(parents=True)
    (folder / "cache" / "kernels").symlink_to(kernels)
    variables = {
        "PYTHONPATH": path_with_tests(),
        "VLLM_OVERLAY_CACHE": str(folder / "cache"),
        "VLLM_OVERLAY_HANG_TIMEOUT": "90",
    }
    members = {
        name: replace(member, flags=(*_FLAGS, *member.flags), variables=variables | member.variables)
        for name, member in members.items()
    }
    with server_pool.start(members, folder, print, "tests.serving.worker.Worker") as servers:
        yield {name: Server(**vars(server)) for name, server in servers.items()}
