"""vLLM's other users of peer memory fall back with the plan, or are refused with the flag to change."""

import pytest

from tests.peers import checks
from tests.peers.workers import Scene, switched
from tests.support.fake_nvml import make_machine

OFF = {"parallel_config.disable_custom_all_reduce": True}
EXPERTS = {
    "model_config": None,
    "parallel_config.enable_expert_parallel": True,
    "parallel_config.tensor_parallel_size": 1,
    "parallel_config.prefill_context_parallel_size": 2,
}


def test_defaults_follow_the_plan(stock, patched):
    assert all(patched(checks.gates, Scene(switched(2)))[0].values())
    assert all(stock(checks.gates, Scene(switched(2), config=OFF))[0].values())
    for answers in patched(checks.gates, Scene(switched(2), config=OFF)):
        assert not any(answers.values())


def test_only_the_users_of_multicast_stop_when_it_fails(patched):
    for answers in patched(checks.gates, Scene(switched(2), faults={1: {"cuMulticastBindMem"}})):
        assert all(allowed != ("multicast" in name) for name, allowed in answers.items()), answers


@pytest.mark.parametrize(
    ("more", "feature", "fix"),
    [
        (
            {"config": EXPERTS | {"parallel_config.all2all_backend": "deepep_low_latency"}},
            "--all2all-backend deepep_low_latency",
            "Use --all2all-backend allgather_reducescatter",
        ),
        (
            {"config": {"kernel_config.moe_backend": "deep_gemm_mega_moe"}},
            "--moe-backend deep_gemm_mega_moe",
            "Use --moe-backend auto",
        ),
        ({"config": {"kernel_config.monokernel": True}}, "--monokernel", "Leave it out"),
        ({"variables": {"VLLM_USE_NCCL_SYMM_MEM": "1"}}, "VLLM_USE_NCCL_SYMM_MEM=1", "Set it to 0"),
    ],
)
def test_what_has_no_fallback_is_refused_on_all_ranks(patched, more, feature, fix):
    for error in patched(checks.all_to_all, Scene(make_machine(2), **more)):
        assert error.startswith(f"OverlayError: {feature}") and error.endswith(f"{fix}.")
        assert "GPU 0 has no proved access to the memory of GPU 1" in error


def test_the_same_is_left_alone_where_it_can_work(patched):
    config = {"kernel_config.monokernel": True, "kernel_config.moe_backend": "deep_gemm_mega_moe"}
    assert patched(checks.all_to_all, Scene(switched(2), config=config)) == ["allgather_reducescatter"] * 2


def test_an_all_to_all_that_vllm_chose_is_changed_and_not_refused(patched):
    chosen = {
        "parallel_config.all2all_backend": "flashinfer_nvlink_one_sided",
        "parallel_config._all2all_backend_auto_one_sided": True,
    }
    scene = Scene(switched(2), config=EXPERTS | OFF | chosen)
    assert patched(checks.all_to_all, scene) == ["allgather_reducescatter"] * 2
