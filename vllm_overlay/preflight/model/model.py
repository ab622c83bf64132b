"""A model under a command's flags, as vLLM will understand it."""

from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from vllm_overlay.preflight.arguments import ServeArguments
from vllm_overlay.preflight.facts import names
from vllm_overlay.preflight.flags import json_object
from vllm_overlay.preflight.model.attention import Attention
from vllm_overlay.preflight.model.files import Files
from vllm_overlay.preflight.model.quantisation import Quantisation
from vllm_overlay.preflight.model.sections import merged, nesting
from vllm_overlay.preflight.model.shapes import Shapes
from vllm_overlay.preflight.model.weights import Weights, from_checkpoint, from_config
from vllm_overlay.sharding.dimensions import number

FAMILIES = frozenset(
    {"llama", "mistral", "mixtral", "phi3", "gpt_oss", "glm4_moe", "minimax_m2"}
    | {"qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
    | {"gemma2", "gemma3_text", "gemma4_text", "deepseek_v3", "deepseek_v32"}
)
"""The language models whose attention and weights the tests hold against vLLM. Others get only warnings."""
_FLAGS = attrgetter(
    *("hf_overrides", "model_impl", "dtype", "quantization", "quantization_config"),
    *("kv_cache_dtype", "attention_backend", "attention_config"),
)
_DTYPES = {"half": "float16", "float": "float32"}


@dataclass(frozen=True)
class ModelFacts:
    files: Files
    arguments: ServeArguments
    """Only those of `_FLAGS` are read."""

    def is_alike_under(self, arguments: ServeArguments) -> bool:
        return _FLAGS(arguments) == _FLAGS(self.arguments)

    @cached_property
    def config(self) -> dict[str, Any]:
        return merged(self.files.config, json_object(self.arguments.hf_overrides) or {})

    @cached_property
    def text(self) -> dict[str, Any]:
        """The language model's section."""
        return nesting(self.config)[-1]

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def sure(self) -> bool:
        """Whether `config` is what vLLM will see."""
        return json_object(self.arguments.hf_overrides) is not None

    @property
    def familiar(self) -> bool:
        """Whether it is one of FAMILIES, built by vLLM's own code."""
        own = self.arguments.model_impl in (None, "auto", "vllm")
        return self.sure and own and str(self.text.get("model_type")) in FAMILIES

    @cached_property
    def quantisation(self) -> Quantisation:
        return Quantisation.of(self.config)

    @cached_property
    def method(self) -> str | None:
        """vLLM's quantisation method: empty for none, and None if the flag contradicts the checkpoint."""
        asked = self.arguments.quantization
        return self.quantisation.method(None if asked == "auto" else asked, self.model_type)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes.of(self.config, self.quantisation)

    @property
    def refuses_float16(self) -> bool:
        return self.model_type in names("float16_refused_by")

    @property
    def stored_dtype(self) -> str:
        stated = (level.get(key) for level in nesting(self.config) for key in ("dtype", "torch_dtype"))
        return str(next(filter(None, stated), ""))

    def dtype(self, capability: int) -> str:
        """The data type that the model will run in, on a card of this compute capability."""
        if (asked := self.arguments.dtype or "auto") != "auto":
            return _DTYPES.get(asked, asked)
        usable = ["bfloat16"] * (capability >= 80) + ["float16"] * (not self.refuses_float16)
        return self.stored_dtype if self.stored_dtype in usable else [*usable, "float32"][0]

    @property
    def cache(self) -> str:
        """The KV cache's type."""
        asked = self.arguments.kv_cache_dtype or "auto"
        return self.quantisation.cache or asked if asked == "auto" else asked

    @property
    def chosen_backend(self) -> str | None:
        """The attention back end that the command names."""
        name = self.arguments.attention_backend or (json_object(self.arguments.attention_config) or {}).get(
            "backend"
        )
        return name.upper() if isinstance(name, str) and name.lower() != "auto" else None

    def forced_backend(self, capability: int) -> str | None:
        """The back end that vLLM sets for Gemma 4's two sizes of head, on cards without FlashAttention 4."""
        if not self.model_type.startswith("gemma4") or len(self.attention.head_sizes) < 2:
            return None
        return (
            None
            if capability // 10 in (9, 10, 11)
            else "FLASHINFER"
            if self.cache == "nvfp4"
            else "TRITON_ATTN"
        )

    @cached_property
    def attention(self) -> Attention:
        text = self.text
        if number(text, "kv_lora_rank") or text.get("compress_ratios"):
            return Attention(latent=True, sparse=bool(number(text, "index_topk")))
        heads = number(text, "num_attention_heads")
        # A model's class may give its heads a size that the file does not state.
        implied = heads and number(text, "hidden_size") // heads * (not self.model_type.startswith("gemma"))
        sizes = {number(text, "head_dim") or implied, number(text, "global_head_dim")} - {0}
        return Attention(tuple(sorted(sizes)), sinks=self.model_type == "gpt_oss")

    def weights(self, capability: int) -> Weights | None:
        """By arithmetic for a familiar model, or else from the size of its files. None where unknown."""
        return self._weights_in_float32 if self.dtype(capability) == "float32" else self._weights_in_halves

    @cached_property
    def _weights_in_halves(self) -> Weights | None:
        return self._weights(16)

    @cached_property
    def _weights_in_float32(self) -> Weights | None:
        return self._weights(32)

    def _weights(self, value_bits: int) -> Weights | None:
        method = self.quantisation.stored if self.method is None else self.method
        if self.arguments.quantization_config:  # It can quantise any part at the load.
            return None
        if self.familiar and (bits := self.quantisation.bits(method) if method else value_bits):
            return from_config(self.text, self.quantisation, bits, value_bits)
        if not self.files.checkpoint_bytes or (method and not self.quantisation.values):
            return None
        scale = 1 if method else value_bits / (32 if self.stored_dtype == "float32" else 16)
        return from_checkpoint(self.files.checkpoint_bytes * scale, self.shapes.layers)
