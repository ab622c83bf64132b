"""Every format, tensor by tensor through vLLM's own loaders, as each rank on an RTX 3090 would load it."""

from unittest import mock

import pytest
import torch

from tests.sharding import absent_ranks, checkpoints, mistakes
from tests.sharding.configs import FORMATS

DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
EXPERT_PARALLEL = {"enable_expert_parallel": True}
CASES = [
    *(("glm4-moe", weights, 3, {}) for weights in FORMATS),
    # Copying its KV heads would leave a padded query head beside real values.
    *(("qwen3", weights, 3, {}) for weights in FORMATS),
    *(("qwen3.5", weights, 3, DRAFTS) for weights in ("plain", "awq", "block-fp8")),
    ("qwen3.5", "ct-int4", 5, {}),
    ("qwen3.5-moe", "plain", 3, DRAFTS | EXPERT_PARALLEL),
    ("qwen3.5-moe", "gptq", 7, {}),
    ("llama", "plain", 3, {"dtype": "float16"}),
    ("llama", "awq", 3, {}),
    ("llama", "ct-int4-asymmetric", 5, {}),
    ("qwen2", "gptq", 3, {}),
    ("qwen2", "block-fp8", 2, {}),
    ("qwen3", "auto-round", 3, {"data_parallel_size": 2}),
    ("qwen3-moe", "awq", 5, {}),
    ("glm4-moe", "gptq", 3, EXPERT_PARALLEL),
    ("minimax-m2", "auto-round", 6, EXPERT_PARALLEL),
    ("minimax-m2", "block-fp8", 8, {}),
]


def errors(folder, family, weights, ranks, flags, mistake=""):
    """How far the ranks' sum is from one rank's result, for each block, and the shapes padded in memory."""
    from tests.sharding import blocks
    from vllm_overlay.sharding.padded_tensor import PaddedTensor

    def summed(config, count):
        total = {}
        for rank in range(count):
            for draft in {False, "speculative_config" in flags}:
                model = absent_ranks.load(config, rank, draft=draft)
                for name, result in blocks.results(model, weights, rank).items():
                    total[name, draft] = total.get((name, draft), 0) + result
        return total

    def configure(name, count, **how):
        saved = checkpoints.save(folder / name, checkpoints.SMALL[family], weights, **how)
        return absent_ranks.configure(saved, count, **flags)

    copied, in_full = [], PaddedTensor._in_full
    with torch.no_grad():
        right = summed(configure("unpacked", 1, unpacked=True), 1)
        config = configure("padded", ranks)
        assert config.model_config.hf_text_config.overlay_padding
        with (
            mistakes.padding_first(mistake),
            mock.patch.object(
                PaddedTensor, "_in_full", lambda self: copied.append(tuple(self.shape)) or in_full(self)
            ),
        ):
            found = summed(config, ranks)
    assert found.keys() == right.keys()
    return {key: float((found[key] - right[key]).norm() / right[key].norm()) for key in right}, copied


@pytest.mark.parametrize(
    ("family", "weights", "ranks", "flags"),
    CASES,
    ids=lambda each: "+".join(each) if type(each) is dict else None,
)
def test_the_ranks_weights_add_up_to_the_model(without_gpu, tmp_path, family, weights, ranks, flags):
    found, copied = without_gpu(errors, tmp_path, family, weights, ranks, flags)
    assert len(found) >= 5
    assert {block: error for block, error in found.items() if not error < 1e-5} == {}
    # Only linear attention's small convolution is ever padded in memory.
    assert {shape[1:] for shape in copied} <= {(1, 4)}


@pytest.mark.parametrize(
    ("family", "weights", "mistake", "blocks"),
    [
        (
            "glm4-moe",
            "awq",
            f"{mistakes.QUERIES} {mistakes.MLP}",
            {"self_attn", "mlp", "shared_experts", "routed_experts"},
        ),
        ("qwen3.5", "block-fp8", mistakes.LINEAR_ATTENTION, {"linear_attn"}),
    ],
)
def test_padding_in_the_wrong_place_shows(without_gpu, tmp_path, family, weights, mistake, blocks):
    found, _ = without_gpu(errors, tmp_path, family, weights, 3, {}, mistake)
    assert {name.rpartition(".")[2] for (name, _), error in found.items() if error > 0.01} == blocks
