"""Which of vLLM's groups get our kernels, what they are timed at, and which of them must halt."""

import pytest

from tests.worker import traffic

KIB = 1024
REPLICAS = {"data_parallel_size": 4, "enable_expert_parallel": True}


@pytest.mark.parametrize(
    ("parallel", "moe", "kinds"),
    [
        ({"tensor_parallel_size": 8, "enable_expert_parallel": True}, True, set()),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, True, set()),
        ({"tensor_parallel_size": 8, "decode_context_parallel_size": 2}, False, {"dcp"}),
        ({"data_parallel_size": 4}, False, set()),
        ({"data_parallel_size": 2, "tensor_parallel_size": 2}, True, {"dp"}),
        (REPLICAS, True, {"dp"}),
        (REPLICAS | {"tensor_parallel_size": 2}, True, {"dp", "ep"}),
        (REPLICAS | {"prefill_context_parallel_size": 2}, True, {"ep"}),
        (REPLICAS | {"all2all_backend": "deepep_low_latency"}, True, set()),
        (REPLICAS | {"enable_fault_tolerance": True}, True, set()),
    ],
)
def test_only_the_groups_that_a_step_uses_are_set_up(on_ranks, parallel, moe, kinds):
    assert on_ranks.in_parent(traffic.used_kinds, parallel, moe) - {"tp"} == kinds


@pytest.mark.parametrize(
    ("kind", "parallel", "draft", "kibibytes"),
    [
        # A token is 6 KiB, and there are three requests at most.
        ("tp", {"tensor_parallel_size": 2}, None, [6, 12, 18]),
        ("tp", {"tensor_parallel_size": 2}, "n-grams", [18, 36, 54]),
        ("tp", {"tensor_parallel_size": 2}, "a third as wide", [2, 4, 6, 12, 18, 36, 54]),
        ("dp", REPLICAS, None, [24, 48, 72]),
        ("ep", REPLICAS | {"tensor_parallel_size": 2}, None, [48, 96]),
        # Two ranks hold 12 of the 48 heads of 128.
        ("dcp", {"tensor_parallel_size": 8, "decode_context_parallel_size": 2}, None, [3, 6, 9]),
    ],
)
def test_the_sizes_to_time_are_those_of_decode_steps(on_ranks, kind, parallel, draft, kibibytes):
    sizes = on_ranks.in_parent(traffic.decode_sizes, kind, parallel, draft)
    assert sizes["all_reduce"] == sizes["reduce_scatter"] == tuple(KIB * size for size in kibibytes)
    assert kind == "tp" or sizes["all_gather"] == sizes["all_reduce"]


@pytest.mark.parametrize(("ranks", "logits"), [(8, 200_064), (6, 200_064), (5, 200_320)])
def test_the_gather_of_logits_is_timed_until_it_is_large(on_ranks, ranks, logits):
    sizes = on_ranks.in_parent(traffic.decode_sizes, "tp", {"tensor_parallel_size": ranks}, None)
    assert sizes["all_gather"] == (*sizes["all_reduce"], 2 * logits, 4 * logits)


@pytest.mark.parametrize(
    ("stages", "shards", "returning"), [(1, 1, [0, 2, 4, 6]), (2, 1, [2, 6]), (1, 2, [0, 4]), (2, 2, [4])]
)
def test_only_the_groups_that_return_tokens_may_run_on_after_a_timeout(on_ranks, stages, shards, returning):
    sizes = {
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": stages,
        "prefill_context_parallel_size": shards,
    }
    assert on_ranks.in_parent(traffic.checked_pairs, "tp", sizes) == returning


@pytest.mark.parametrize(("executor", "returning"), [("mp", [0]), ("external_launcher", [])])
def test_where_every_rank_returns_tokens_every_other_group_halts(on_ranks, executor, returning):
    parallel = {"tensor_parallel_size": 8, "distributed_executor_backend": executor}
    assert on_ranks.in_parent(traffic.checked_pairs, "dcp", parallel) == returning
