"""Configs with the shapes of published models, and the quantisation sections of their checkpoints."""

from tests.fit.configs import AWQ, FP8, LLAMA_8B, MINIMAX_M2

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def _config(architecture, model_type, *sizes, vocabulary=151936, **rest):
    names = {"architectures": [architecture], "model_type": model_type}
    common = {"vocab_size": vocabulary, "max_position_embeddings": 32768, "dtype": "bfloat16"}
    return names | dict(zip(_KEYS, sizes, strict=True)) | common | rest


def _hybrid(kind, *sizes, values, **rest):
    name = "Qwen3_5Moe" if kind.endswith("moe") else "Qwen3_5"
    text = _config("", f"{kind}_text", *sizes, vocabulary=248320, head_dim=256, **rest) | {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": values,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "full_attention_interval": 4,
        "mtp_num_hidden_layers": 1,
    }
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": kind,
        "text_config": {key: value for key, value in text.items() if value and key != "architectures"},
        "vision_config": tower | {"out_hidden_size": sizes[0], "deepstack_visual_indexes": []},
    }


def _qwen3_moe(*sizes, expert):
    experts = {"moe_intermediate_size": expert, "num_experts": 128, "num_experts_per_tok": 8}
    return _config("Qwen3MoeForCausalLM", "qwen3_moe", *sizes, head_dim=128, **experts)


def _glm(*sizes, expert, experts, dense):
    moe = {"moe_intermediate_size": expert, "n_routed_experts": experts, "first_k_dense_replace": dense}
    rest = {"head_dim": 128, "n_shared_experts": 1, "attention_bias": True, "vocabulary": 151552}
    return _config("Glm4MoeForCausalLM", "glm4_moe", *sizes, **moe, **rest)


_LLAMA, _QWEN2, _QWEN3 = (
    ("LlamaForCausalLM", "llama"),
    ("Qwen2ForCausalLM", "qwen2"),
    ("Qwen3ForCausalLM", "qwen3"),
)
MODELS = {
    "SmolLM2-135M": _config(*_LLAMA, 576, 1536, 30, 9, 3, vocabulary=49152, tie_word_embeddings=True),
    "Llama-3.2-1B": _config(*_LLAMA, 2048, 8192, 16, 32, 8, vocabulary=128256, tie_word_embeddings=True),
    "Llama-3.1-8B": LLAMA_8B,
    "Llama-3.3-70B": _config(*_LLAMA, 8192, 28672, 80, 64, 8, vocabulary=128256),
    "Qwen2.5-0.5B": _config(*_QWEN2, 896, 4864, 24, 14, 2, tie_word_embeddings=True),
    "Qwen2.5-7B": _config(*_QWEN2, 3584, 18944, 28, 28, 4, vocabulary=152064),
    "Qwen2.5-72B": _config(*_QWEN2, 8192, 29568, 80, 64, 8, vocabulary=152064),
    "Qwen3-14B": _config(*_QWEN3, 5120, 17408, 40, 40, 8, head_dim=128),
    "Qwen3-32B": _config(*_QWEN3, 5120, 25600, 64, 64, 8, head_dim=128),
    "Qwen3-30B-A3B": _qwen3_moe(2048, 6144, 48, 32, 4, expert=768),
    "Qwen3-235B-A22B": _qwen3_moe(4096, 12288, 94, 64, 4, expert=1536),
    "Qwen3.5-27B": _hybrid("qwen3_5", 5120, 17408, 64, 24, 4, values=48),
    "Qwen3.5-35B-A3B": _hybrid(
        "qwen3_5_moe",
        *(2048, 0, 40, 16, 2),
        values=32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "GLM-4.5-Air": _glm(4096, 10944, 46, 96, 8, expert=1408, experts=128, dense=1),
    "GLM-4.6": _glm(5120, 12288, 92, 96, 8, expert=1536, experts=160, dense=3),
    "MiniMax-M2": {
        key: value for key, value in MINIMAX_M2.items() if key not in ("quantization_config", "auto_map")
    },
}


def compressed(layout, weights, inputs=None):
    scheme = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head"],
    }


_INT4, _E4M3 = {"type": "int", "num_bits": 4, "strategy": "group"}, {"type": "float", "num_bits": 8}
_INT8, _BY_TOKEN = {"type": "int", "num_bits": 8}, {"strategy": "token", "dynamic": True}
_INTEGERS = {"bits": 4, "group_size": 128, "sym": True}
FORMATS = {
    "plain": None,
    "awq": AWQ,
    "gptq": {"quant_method": "gptq", "desc_act": False} | _INTEGERS,
    "gptq-8-bit": {"quant_method": "gptq", "desc_act": False} | _INTEGERS | {"bits": 8},
    "gptq-rows": {"quant_method": "gptq", "desc_act": False} | _INTEGERS | {"group_size": -1},
    "auto-round-awq": {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"} | _INTEGERS,
    "auto-round": {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"} | _INTEGERS,
    "block-fp8": FP8,
    "tensor-fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "ct-int4": compressed("pack-quantized", _INT4 | {"group_size": 128}),
    "ct-int4-asymmetric": compressed("pack-quantized", _INT4 | {"group_size": 32, "symmetric": False}),
    "ct-int4-rows": compressed("pack-quantized", _INT4 | {"strategy": "channel"}),
    "ct-w8a16": compressed("pack-quantized", _INT8 | {"strategy": "group", "group_size": 128}),
    "ct-fp8-static": compressed(
        "float-quantized", _E4M3 | {"strategy": "tensor"}, _E4M3 | {"strategy": "tensor"}
    ),
    "ct-int8": compressed("int-quantized", _INT8 | {"strategy": "channel"}, _INT8 | _BY_TOKEN),
    "ct-fp8": compressed("float-quantized", _E4M3 | {"strategy": "channel"}, _E4M3 | _BY_TOKEN),
    "ct-block-fp8": compressed(
        "float-quantized",
        _E4M3 | {"strategy": "block", "block_structure": [128, 128]},
        _E4M3 | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
}


def config(model, weights="plain", **changes):
    section = FORMATS[weights] and FORMATS[weights] | changes
    return MODELS[model] | ({"quantization_config": section} if section else {})
