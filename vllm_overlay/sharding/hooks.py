"""Has vLLM build the padded model, and load the checkpoint into it.

The model's config grows, and carries the recipe to the ranks and into the compile cache's key.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.v1.kv_cache_interface import is_quantized_kv_cache, kv_cache_uses_per_token_head_scales

from vllm_overlay.settings import read_settings
from vllm_overlay.sharding import tensors
from vllm_overlay.sharding.decide import decide
from vllm_overlay.sharding.families import Family, family_of
from vllm_overlay.sharding.layout import Layout
from vllm_overlay.sharding.padding import CannotPad, Refusal
from vllm_overlay.sharding.recipe import Recipe

logger = init_logger("vllm.overlay.sharding")
_RECIPE = "overlay_padding"
_KEYS = {
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "linear_key_heads": "linear_num_key_heads",
    "linear_value_heads": "linear_num_value_heads",
    "mlp_width": "intermediate_size",
    "shared_expert_width": "shared_expert_intermediate_size",
}


def pad_model(arguments: Any, model: ModelConfig) -> None:
    """Grows the config of a model that the ranks do not divide. `arguments` are vLLM's EngineArgs."""
    if arguments.tensor_parallel_size == 1 or read_settings().padding == "off":
        return
    if not (family := _family(model)):
        return  # vLLM judges these by itself, and the preflight names the layouts that work.
    config = model.hf_config.to_dict()
    layout = Layout.from_flags(vars(arguments), _capability(model))
    outcome = decide(config, replace(layout, quantization=model.quantization))
    if isinstance(outcome, Refusal):
        raise CannotPad(str(outcome))
    if outcome:
        recipe = Recipe.of(config, family, outcome)
        if model.quantization and arguments.load_format != "dummy":
            # The config does not say which tensors there are. One that cannot be padded raises here.
            kinds = dict(tensors.padded_weights(_kinds_of_tensor(model.model, model.revision), recipe))
            cache = arguments.kv_cache_dtype
            if is_quantized_kv_cache(cache) and not kv_cache_uses_per_token_head_scales(cache):
                tensors.check_key_scales(kinds, recipe)
        _grow(model, family, recipe)
        if outcome.whole_tower and model.multimodal_config:
            model.multimodal_config.mm_encoder_tp_mode = "data"
        logger.info("vllm-overlay pads the model with zeros for -tp %d: %s", outcome.ranks, outcome)


def pad_draft(speculative: SpeculativeConfig) -> None:
    """Grows the draft layer's config as the model's has grown."""
    target, draft = speculative.target_model_config, speculative.draft_model_config
    if (recipe := _recipe(target)) and not _recipe(draft):
        family = _family(target)
        assert family
        _grow(draft, family, recipe)


def padded_weights(weights: Iterable[tuple[str, Tensor]], model: ModelConfig) -> Iterable[tuple[str, Tensor]]:
    recipe = _recipe(model)
    return tensors.padded_weights(weights, recipe) if recipe else weights


def refuse_new_weights(config: VllmConfig) -> None:
    """Stops a weight update before it has changed anything."""
    if _recipe(getattr(config, "model_config", None)):
        raise CannotPad(
            "The weights of a padded model cannot be replaced. Restart the server, or take a "
            "--tensor-parallel-size that divides the model, and --pipeline-parallel-size for the other GPUs."
        )


def vocabulary_step(step: int, ranks: int) -> int:
    """What an embedding or a head rounds its vocabulary up to."""
    recipe = _current_recipe()
    return step * ranks if recipe and recipe.grows("vocabulary") else step


def shared_expert_width(width: int) -> int:
    """The width of GLM's shared expert, which vLLM would derive from that of its routed ones."""
    recipe = _current_recipe()
    return recipe.sizes["shared_expert_width"][1] if recipe else width


def keeps_draft_input_whole() -> bool:
    """Whether each rank holds all of the projection into a draft layer. The hidden size cannot be padded."""
    recipe = _current_recipe()
    return bool(recipe and recipe.whole_draft_input)


def true_norm(scaling: float, epsilon: float) -> tuple[float, float]:
    """Attention's scale and the norms' epsilon with which a norm across heads divides by the true width.

    The norms take the mean over the padded width, which is `share` times the true mean. With epsilon
    scaled alike, Q and K each come out 1 / sqrt(share) too large, and only their product is ever used.
    """
    recipe = _current_recipe()
    true, padded = recipe.sizes["heads"] if recipe else (1, 1)
    share = true / padded
    return scaling * share, epsilon * share


def _grow(model: ModelConfig, family: Family, recipe: Recipe) -> None:
    text = model.hf_text_config
    text.head_dim = recipe.head_size  # Or it would be derived from the count of heads.
    for part, key in (_KEYS | {"expert_width": family.expert_width_key}).items():
        if key and recipe.grows(part):
            setattr(text, key, recipe.sizes[part][1])
    setattr(text, _RECIPE, asdict(recipe))
    model.model_arch_config = model.get_model_arch_config()


@functools.cache
def _kinds_of_tensor(model: str, revision: str | None) -> list[tuple[str, Tensor]]:
    """Without data, the checkpoint's tensors that differ in more than their layer or expert."""
    try:
        headers = get_safetensors_params_metadata(model, revision=revision)
        shapes = {name: tuple(header["shape"]) for name, header in headers.items()}
        kinds = {(re.sub(r"\.\d+\.", ".", name), shape): name for name, shape in shapes.items()}
        return [(name, torch.empty(shape, device="meta")) for (_, shape), name in kinds.items()]
    except Exception:  # vLLM's loader reports a broken file, and the load checks each tensor again.
        return []


def _family(model: ModelConfig) -> Family | None:
    return family_of({"architectures": model.architectures})


def _recipe(model: ModelConfig | None) -> Recipe | None:
    fields = getattr(getattr(model, "hf_text_config", None), _RECIPE, None)
    return Recipe(**fields) if isinstance(fields, dict) else None


def _current_recipe() -> Recipe | None:
    return _recipe(getattr(get_current_vllm_config_or_none(), "model_config", None))


def _capability(model: ModelConfig) -> tuple[int, int] | None:
    """The first GPU's compute capability, by which vLLM chooses kernels. Only FP8 experts depend on it."""
    if not (model.quantization == "fp8" and model.is_moe and current_platform.is_cuda()):
        return None
    found = current_platform.get_device_capability()
    return (found.major, found.minor) if found else None
