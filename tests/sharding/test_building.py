"""Published models as vLLM builds them for NVIDIA GPUs, without their weights."""

import json
import os
import random
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests.sharding import absent_ranks, checkpoints
from tests.sharding.absent_ranks import ADA, AMPERE
from tests.sharding.configs import FORMATS, MODELS, config
from vllm_overlay.sharding.decide import decide
from vllm_overlay.sharding.layout import Layout
from vllm_overlay.sharding.padding import CannotPad, Padding


def saved(folder, model, layers=None):
    """A folder with this config alone, cut down to `layers`."""
    if layers:
        text = model.get("text_config", model) | {"num_hidden_layers": layers}
        model = model | {"text_config": text} if "text_config" in model else text
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))
    return folder


def built(folder, ranks, **flags):
    from vllm_overlay.fit.sizing import dry_build

    made = absent_ranks.configure(folder, ranks, skip_tokenizer_init=True, **flags)
    with dry_build.as_rank(made, 0):
        return dry_build.build(made, made.model_config)[0]


def outcomes(folder, ranks, capability):
    """Why stock vLLM cannot build it, if so, and the layers that we pad and Marlin would not take."""
    from vllm_overlay.sharding import hooks

    absent_ranks.use_gpu(capability)
    try:
        with mock.patch.object(hooks, "decide", lambda *_: None):
            stock = built(folder, ranks)
        assert not any(map(has_too_few_scales, stock.modules()))
    except Exception as error:
        return repr(error)[:300], marlin_refuses(built(folder, ranks))
    shapes = [[each.shape for each in model.parameters()] for model in (stock, built(folder, ranks))]
    assert shapes[0] == shapes[1]
    return None, []


def has_too_few_scales(layer):
    """vLLM builds a GPTQ layer whose shard ends inside a group, but gives it no scales for that group."""
    return (
        hasattr(layer, "scales")
        and len(layer.qweight) * 8 % 128 > 0
        and layer.qweight.shape[1] == layer.scales.shape[1]
    )


def marlin_refuses(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    from vllm_overlay.sharding import hooks, tensors

    text = model.config.get_text_config()
    recipe = hooks.Recipe(**text.overlay_padding)
    if not getattr(model.config, "quantization_config", None):
        return []
    group, refused = max(recipe.groups, default=-1), []
    for name, layer in model.named_modules():
        unfused = name.replace("qkv_proj", "q_proj").replace("qkvz", "qkv").replace("routed_experts", "w2")
        grown = any(tensors.re.search(rf"\.{rule.module}$", unfused) for rule in tensors.rules(recipe))
        if grown and isinstance(layer, RoutedExperts):
            refused += [name] * (not marlin_utils.check_moe_marlin_supports_layer(layer, group))
        elif grown and isinstance(layer, LinearBase) and "conv1d" not in name:
            refused += [name] * (not marlin_utils.check_marlin_supports_layer(layer, group))
    return refused


def published(model, weights):
    """The config, with the layers that published checkpoints leave in bf16 listed as such."""
    from tests.sharding.quantised import leaving_plain

    if not FORMATS[weights]:
        return config(model)
    prefix = "model.language_model" if "text_config" in MODELS[model] else "model"
    plain = ("mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_a", "linear_attn.in_proj_b")
    modules = ["lm_head", *(f"{prefix}.layers.{layer}.{name}" for layer in range(4) for name in plain)]
    modules += ["model.layers.0.mlp." + name for name in ("gate_proj", "up_proj", "down_proj")] * (
        model == "GLM-4.5-Air" and "fp8" not in weights
    )
    whole = MODELS[model] | {"quantization_config": leaving_plain(FORMATS[weights], modules)}
    if "vision_config" in whole:  # The tower is never quantised.
        return whole["text_config"] | {
            "architectures": [whole["architectures"][0].replace("ConditionalGeneration", "CausalLM")],
            "quantization_config": whole["quantization_config"],
        }
    return whole


AT_THE_EDGE = [
    ("MiniMax-M2", "block-fp8", 8, AMPERE),
    ("MiniMax-M2", "block-fp8", 8, ADA),
    ("MiniMax-M2", "ct-block-fp8", 8, ADA),
    ("MiniMax-M2", "auto-round", 8, AMPERE),
    ("GLM-4.5-Air", "ct-int4", 2, AMPERE),
    ("Qwen2.5-72B", "awq", 2, AMPERE),
    ("Qwen2.5-72B", "gptq", 2, AMPERE),
    ("Qwen2.5-72B", "ct-fp8", 2, AMPERE),
    ("Qwen3-30B-A3B", "gptq", 4, AMPERE),
    ("Qwen3.5-27B", "plain", 3, AMPERE),
]
_pick = random.Random(0).choice
AT_RANDOM = [
    (
        model,
        _pick(["plain", "awq", "gptq", "auto-round", "block-fp8", "ct-int4", "ct-fp8"]),
        _pick(range(2, 9)),
        AMPERE,
    )
    for model in MODELS
    if "Smol" not in model
]


@pytest.mark.parametrize(("model", "weights", "ranks", "capability"), AT_THE_EDGE + AT_RANDOM, ids=str)
def test_we_pad_just_where_stock_stops_and_marlin_takes_the_shards(
    without_gpu, tmp_path, model, weights, ranks, capability
):
    whole = published(model, weights)
    stock_error, refused = without_gpu(outcomes, saved(tmp_path, whole, 4), ranks, capability)
    padding = decide(whole, Layout(ranks, capability=capability))
    assert isinstance(padding, Padding) if stock_error else padding is None, stock_error
    assert refused == []


def weight_bytes(folder, ranks, flags):
    return [sum(each.nbytes for each in built(folder, count, **flags).parameters()) for count in (1, ranks)]


@pytest.mark.parametrize(
    ("model", "weights", "ranks", "flags", "most"),
    [
        ("Llama-3.3-70B", "plain", 3, {}, 0.38),
        ("MiniMax-M2", "block-fp8", 6, {}, 0.19),
        ("MiniMax-M2", "block-fp8", 6, {"enable_expert_parallel": True}, 0.19),
    ],
)
def test_a_rank_holds_little_more_than_its_share(without_gpu, tmp_path, model, weights, ranks, flags, most):
    whole, own = without_gpu(weight_bytes, saved(tmp_path, config(model, weights)), ranks, flags)
    print(f"{own / whole:.2%}")
    assert 1 / ranks < own / whole <= most
    padding = decide(config(model, weights), Layout.from_flags({"tensor_parallel_size": ranks} | flags))
    assert padding.weight_bytes / ranks + padding.added_bytes == pytest.approx(own, rel=0.02)


def compile_factors(folder, ranks, capability):
    absent_ranks.use_gpu(capability)
    return absent_ranks.configure(folder, ranks, skip_tokenizer_init=True).model_config.compile_factors()


def test_a_graph_compiled_without_the_padding_is_not_reused(without_gpu, tmp_path):
    folder = saved(tmp_path, config("MiniMax-M2", "block-fp8"))
    padded, again, stock = (without_gpu(compile_factors, folder, 8, each) for each in (AMPERE, AMPERE, ADA))
    assert padded == again != stock
    # Padded heads do not divide the hidden size, which transformers checks in some places.
    assert without_gpu(compile_factors, saved(tmp_path, config("Llama-3.1-8B")), 3, AMPERE)


def configure(folder, ranks, flags):
    absent_ranks.configure(folder, ranks, **flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"quantization": "fp8"}, "quantised as they load"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config"),
        ({"speculative_config": {"model": "other", "num_speculative_tokens": 2}}, "a draft model"),
    ],
)
def test_what_would_load_weights_round_the_padding_is_refused(without_gpu, tmp_path, flags, cause):
    folder = checkpoints.save(tmp_path, checkpoints.SMALL["llama"])
    with pytest.raises(CannotPad, match=f"{cause}.*: 1, 2, 4, 8\\..*-size 1 --pipeline-parallel-size 3"):
        without_gpu(configure, folder, 3, flags)


def test_a_tensor_that_cannot_be_padded_is_refused_before_the_load(without_gpu, tmp_path):
    folder = checkpoints.save(tmp_path, checkpoints.SMALL["qwen3.5"], "awq")
    # Its 8 heads grow to 12, which are no whole words of eight.
    name = "model.language_model.layers.0.linear_attn.in_proj_a.qweight"
    save_file({name: torch.zeros(checkpoints.HIDDEN, 1, dtype=torch.int32)}, folder / "more.safetensors")
    with pytest.raises(CannotPad, match=f"{name}.*--pipeline-parallel-size"):
        without_gpu(configure, folder, 3, {})
    without_gpu(configure, folder, 3, {"load_format": "dummy"})


@pytest.mark.parametrize("scale", ["k_scale", "k_proj.output_scale"])
def test_minimaxs_scales_for_keys_are_refused_only_where_the_cache_would_use_them(
    without_gpu, tmp_path, scale
):
    minimax, glm = (saved(tmp_path / name, config(name, "block-fp8")) for name in ("MiniMax-M2", "GLM-4.6"))
    for folder in (minimax, glm):
        save_file({f"model.layers.0.self_attn.{scale}": torch.tensor(1.0)}, folder / "model.safetensors")
    with pytest.raises(CannotPad, match=f"{scale}.*Leave out --kv-cache-dtype"):
        without_gpu(configure, minimax, 6, {"kv_cache_dtype": "fp8"})
    for folder, ranks, cache in ((minimax, 6, "auto"), (minimax, 8, "fp8"), (glm, 6, "fp8")):
        without_gpu(configure, folder, ranks, {"kv_cache_dtype": cache})


def error_with_padding_off(folder):
    os.environ["VLLM_OVERLAY_PADDING"] = "off"
    with pytest.raises(ValueError) as caught:
        absent_ranks.configure(folder, 3, skip_tokenizer_init=True)
    return str(caught.value)


def test_turned_off_it_leaves_vllms_own_error(without_gpu, tmp_path):
    error = without_gpu(error_with_padding_off, saved(tmp_path, config("Llama-3.1-8B")))
    assert "attention heads (32) must be divisible by tensor parallel size (3)" in error
