"""A seeded MiniMax-M2 of real width, saved twice: in int4, and those same values in bf16."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

REAL_WIDTH = {
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
}
VOCABULARY, EXPERTS, EXPERTS_A_TOKEN = 4096, 8, 2
_GROUP = 128
_AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "data_type": "int",
    "bits": 4,
    "group_size": _GROUP,
    "sym": True,
}
_PARSERS_TOKENS = [
    "<unk>",
    "<s>",
    "</s>",
    "<think>",
    "</think>",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
]


def save(folder: Path, layers: int, device: str, width=REAL_WIDTH) -> tuple[Path, Path]:
    """Returns the bf16 folder and the int4 one. One reference therefore serves for both."""
    plain, packed = folder / "bf16", folder / "int4"
    config = transformers.MiniMaxM2Config(
        **width,
        architectures=["MiniMaxM2ForCausalLM"],
        num_hidden_layers=layers,
        num_local_experts=EXPERTS,
        num_experts_per_tok=EXPERTS_A_TOKEN,
        scoring_func="sigmoid",
        use_routing_bias=True,
        vocab_size=VOCABULARY,
        max_position_embeddings=2048,
        bos_token_id=1,
        eos_token_id=2,
        dtype="bfloat16",
    ).to_diff_dict()
    for path, extra in ((plain, {}), (packed, {"quantization_config": _AUTO_ROUND})):
        _tokenizer().save_pretrained(path)
        (path / "config.json").write_text(json.dumps(config | extra))
    random, hidden = torch.Generator(device).manual_seed(0), width["hidden_size"]
    ends = {
        "model.embed_tokens.weight": _normal(random, VOCABULARY, hidden).bfloat16(),
        "lm_head.weight": (_normal(random, VOCABULARY, hidden) / hidden**0.5).bfloat16(),
        "model.norm.weight": _norm(random, hidden),
    }
    for path in (plain, packed):
        save_file(ends, path / "ends.safetensors")
    for layer in range(layers):
        for path, tensors in zip((plain, packed), _layer(random, width), strict=True):
            named = {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}
            save_file(named, path / f"layer-{layer}.safetensors")
    return plain, packed


def _layer(random, width):
    hidden, expert = width["hidden_size"], width["intermediate_size"]
    q, kv = (width[heads] * width["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    # The bias alone picks the experts. Otherwise a rounding error could swap one, and hide any other error.
    bias = torch.randperm(EXPERTS, generator=random, device=random.device) * 2.0
    plain = {
        "input_layernorm.weight": _norm(random, hidden),
        "post_attention_layernorm.weight": _norm(random, hidden),
        "self_attn.q_norm.weight": _norm(random, q),
        "self_attn.k_norm.weight": _norm(random, kv),
        "block_sparse_moe.gate.weight": _normal(random, EXPERTS, hidden) / hidden**0.5,
        "block_sparse_moe.e_score_correction_bias": bias,
    }
    packed = dict(plain)
    attention = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    shapes = {f"self_attn.{name}_proj": shape for name, shape in attention.items()} | {
        f"block_sparse_moe.experts.{number}.{name}": shape
        for number in range(EXPERTS)
        for name, shape in (("w1", (expert, hidden)), ("w2", (hidden, expert)), ("w3", (expert, hidden)))
    }
    for name, (outputs, inputs) in shapes.items():
        plain[f"{name}.weight"], parts = _matrix(random, outputs, inputs)
        packed |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return plain, packed


def _matrix(random, outputs, inputs):
    """Scales are powers of two, so bf16 holds every weight exactly. They vary, so the ranks' sums do."""
    levels = torch.randint(1, 16, (inputs, outputs), generator=random, device=random.device)
    exponents = torch.randint(-9, -7, (inputs // _GROUP, outputs), generator=random, device=random.device)
    scales = 2.0**exponents
    weight = (levels - 8) * scales.repeat_interleave(_GROUP, dim=0)
    shifts = torch.arange(0, 32, 4, device=random.device).view(1, 8, 1)
    return weight.t().contiguous().bfloat16(), {
        "qweight": (levels.view(-1, 8, outputs) << shifts).sum(dim=1).int(),
        # GPTQ stores each zero point less one.
        "qzeros": torch.full((inputs // _GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": scales.half(),
    }


def _normal(random, *shape):
    return torch.randn(shape, generator=random, device=random.device)


def _norm(random, size):
    return (torch.rand(size, generator=random, device=random.device) + 0.5).bfloat16()


def _tokenizer():
    words = _PARSERS_TOKENS + [f"w{number}" for number in range(len(_PARSERS_TOKENS), VOCABULARY)]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    )
