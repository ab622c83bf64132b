import pytest

from tests.support import models
from tests.support.sandbox import Sandbox
from vllm_overlay.cli.launch.cpu import has_cpu_backend
from vllm_overlay.cli.launch.gpu import why_no_gpu
from vllm_overlay.patching.installation import Installation

_LONGEST_ON_A_GPU = (
    "tests/sharding/test_gpu.py",
    "tests/overlap/test_gpu.py",
    "tests/serving/test_restart.py",
    "tests/serving/test_minimax.py",
    "tests/fit/test_gpu.py",
)
"""Each takes minutes, so they go first."""


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(_LONGEST_ON_A_GPU))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if reason := why_no_gpu():
            pytest.skip(f"needs a GPU, and found none ({reason})")
    elif item.get_closest_marker("server") and not has_cpu_backend(Installation.find()):
        pytest.skip("needs vLLM's CPU back end, which `make test` builds on x86-64")


@pytest.fixture(scope="session")
def tiny_minimax(tmp_path_factory):
    """The folder of a seeded float32 MiniMax-M2, with a tokenizer and a chat template."""
    return models.save_minimax_m2(tmp_path_factory.mktemp("tiny-minimax-m2"))


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


@pytest.fixture(scope="session")
def emulated_gpus(tmp_path_factory):
    # These import torch, which most tests do without.
    from tests.support import emulator
    from tests.support.rigs import Rig

    return Rig(emulator.build(tmp_path_factory.mktemp("emulator")))
