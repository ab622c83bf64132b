"""What test_traffic.py asks in the process that has imported vLLM. The model is a MiniMax-M2."""

import copy
from types import SimpleNamespace

from tests.worker import ranks


def _config(parallel):
    from vllm.config import DeviceConfig, VllmConfig

    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config, config.scheduler_config.max_num_seqs = copy.deepcopy(ranks._shared["minimax"]), 3
    vars(config.parallel_config).update(parallel)
    return config


def _sizes_of_groups(parallel):
    """As vLLM's initialize_model_parallel makes them."""
    tp, dp = parallel.tensor_parallel_size, parallel.data_parallel_size
    pcp, experts = parallel.prefill_context_parallel_size, tp * dp * parallel.prefill_context_parallel_size
    dcp, pp = parallel.decode_context_parallel_size, parallel.pipeline_parallel_size
    return {"tp": tp, "dcp": dcp, "pcp": pcp, "pp": pp, "dp": dp, "ep": experts, "eplb": experts}


def used_kinds(parallel, moe):
    from vllm_overlay.worker.traffic import is_used

    config = _config(parallel)
    config.model_config.model_arch_config.num_experts *= moe
    sizes = _sizes_of_groups(config.parallel_config)
    return {kind for kind, size in sizes.items() if size > 1 and is_used(kind, config)}


def decode_sizes(kind, parallel, draft):
    from vllm_overlay.worker import traffic

    config = _config(parallel)
    model = config.model_config
    model.model_arch_config.vocab_size = 200_064
    if draft == "a third as wide":
        model = copy.deepcopy(model)
        model.model_arch_config.hidden_size //= 3
    if draft:
        config.speculative_config = SimpleNamespace(
            num_speculative_tokens=2, draft_model_config=model, draft_tensor_parallel_size=None
        )
    return traffic.decode_sizes(kind, config, _sizes_of_groups(config.parallel_config)[kind])


def checked_pairs(kind, parallel):
    """The first ranks of those among four groups of two."""
    from vllm_overlay.worker.traffic import is_checked

    config = _config(parallel)
    return [first for first in range(0, 8, 2) if is_checked(kind, config, [first, first + 1])]
