"""The padding of published models, for every count of ranks from 2 to 8."""

import json
import random
from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sharding.configs import FORMATS, MODELS, compressed, config
from vllm_overlay.sharding.decide import decide
from vllm_overlay.sharding.dimensions import read_dimensions
from vllm_overlay.sharding.families import family_of
from vllm_overlay.sharding.formats import read_format
from vllm_overlay.sharding.layout import Layout
from vllm_overlay.sharding.padding import Padding, Refusal
from vllm_overlay.sharding.recipe import Recipe

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def places(axis):
    """What each place of a padded axis holds: an index of the true one, or None."""
    found = [None] * axis.padded
    for source, target, length in axis.runs:
        assert found[target : target + length] == [None] * length
        found[target : target + length] = range(source, source + length)
    return found


def check(whole, layout):
    padding = decide(whole, layout)
    if padding is None:
        return False
    assert isinstance(padding, Padding), padding
    ranks, family, weights = layout.tensor_parallel, family_of(whole), read_format(whole)
    true = read_dimensions(whole, family)
    padded = replace(true, **{part: growth.padded for part, growth in padding.grown.items()})
    assert all(growth.padded > growth.true == getattr(true, part) for part, growth in padding.grown.items())

    # vLLM's own conditions.
    cut = [padded.heads, padded.linear_key_heads, padded.mlp_width, padded.shared_expert_width]
    cut += [-(-padded.vocabulary // 64) * 64, 0 if layout.expert_parallel else padded.expert_width]
    assert not any(size % ranks for size in cut)
    assert padded.kv_heads % ranks == 0 or ranks % padded.kv_heads == 0
    assert (
        padded.linear_value_heads * true.linear_key_heads == padded.linear_key_heads * true.linear_value_heads
    )
    assert padding.whole_tower == any(size % ranks for size in true.tower_cuts)
    assert not (layout.expert_parallel and "expert_width" in padding.grown)

    # Each query head is held once, and beside its own keys. The recipe reaches the ranks as JSON.
    recipe = Recipe(**json.loads(json.dumps(asdict(Recipe.of(whole, family, padding)))))
    queries, keys = places(recipe.axis("heads")), places(recipe.axis("kv_heads"))
    assert [head for head in queries if head is not None] == list(range(true.heads))
    for place, head in enumerate(queries):
        assert head is None or keys[place // (padded.heads // padded.kv_heads)] == head // (
            true.heads // true.kv_heads
        )
    if family.norms_across_heads:
        assert queries.count(None) * len(keys) == keys.count(None) * len(queries)

    if weights.method:
        inputs = {"heads": true.head_size, "linear_value_heads": true.linear_value_size}
        inputs |= dict.fromkeys(("mlp_width", "shared_expert_width", "expert_width"), 1)
        for part in inputs.keys() & padding.grown.keys():
            shard = padding.grown[part].padded * inputs[part] // ranks
            assert shard % weights.group == 0 and shard % (64 if part == "expert_width" else 128) == 0
        for source, target, _ in recipe.axis("heads", true.head_size).runs:
            assert source % weights.group == 0 == target % weights.group
    elif "heads" in padding.grown:
        assert padded.kv_heads // ranks == -(-true.kv_heads // ranks), "No rank could hold fewer KV heads."
    return True


@pytest.mark.parametrize("model", MODELS)
def test_every_count_of_ranks_in_every_format(model):
    coin = random.Random(model)
    padded = [
        check(config(model, weights), Layout(ranks, expert_parallel=coin.random() < 0.3, capability=(8, 6)))
        for weights in FORMATS
        for ranks in range(2, 9)
    ]
    assert sum(padded) >= 3 * len(FORMATS)


@SEEDED
@given(
    st.sampled_from(["Qwen3-14B", "MiniMax-M2"]),
    st.sampled_from(list(FORMATS)),
    *(st.integers(1, 12), st.integers(1, 16), st.sampled_from([32, 64, 80, 128]), st.integers(2, 16)),
)
def test_other_counts_of_heads(model, weights, kv_heads, group, size, ranks):
    heads = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * group, "head_dim": size}
    assert check(config(model, weights) | heads, Layout(ranks)) or (kv_heads * group) % ranks == 0


def test_the_line_for_a_llama_70b_on_three():
    assert str(decide(config("Llama-3.3-70B", "awq"), Layout(3))) == (
        "attention heads 64 to 72, KV heads 8 to 9, MLP width 28672 to 28800. "
        "It costs about 280 MiB of weights a rank (2.3%), and 12% more KV cache a token."
    )


def test_kv_heads_are_copied_where_that_wastes_less():
    padding = decide(config("Qwen2.5-7B"), Layout(8))
    assert (padding.grown["heads"], padding.grown["kv_heads"], padding.kv_copies) == ((28, 32), (4, 8), 2)


@pytest.mark.parametrize(
    ("weights", "changes", "copies"),
    [
        ("gptq", {}, 2),
        ("gptq", {"dynamic": {"+:.*o_proj": {"bits": 8}}}, 2),
        ("ct-int8", {}, 2),
        ("gptq-rows", {}, 1),
        ("gptq", {"dynamic": {"+:.*o_proj": {"group_size": -1}}}, 1),
        ("awq", {"group_size": -1}, 1),
        ("auto-round", {"extra_config": {"model.layers.3.self_attn.o_proj": {"group_size": -1}}}, 1),
        ("ct-int4-rows", {}, 1),
    ],
)
def test_packed_rows_with_one_scale_get_no_padded_query_head_beside_real_values(weights, changes, copies):
    """Seven query heads do not divide between two copies."""
    assert decide(config("Qwen2.5-7B", weights, **changes), Layout(8)).kv_copies == copies


@pytest.mark.parametrize(
    ("layout", "padded"),
    [
        (Layout(8, capability=(8, 6)), True),
        (Layout(8, capability=(8, 9)), False),
        (Layout(8), False),
        (Layout(8, capability=(8, 6), expert_parallel=True), False),
        (Layout(8, capability=(8, 6), moe_backend="marlin"), False),
    ],
)
def test_block_fp8_experts_on_eight_are_padded_only_where_vllm_has_no_way_of_its_own(layout, padded):
    padding = decide(config("MiniMax-M2", "block-fp8"), layout)
    assert (padding and padding.grown) == ({"expert_width": (1536, 2048)} if padded else None)


@pytest.mark.parametrize(
    ("weights", "listing"),
    [
        ("awq", {"modules_to_not_convert": ["shared_expert"]}),
        ("gptq", {"dynamic": {"-:.*shared_expert.*": {}}}),
        ("gptq", {"modules_in_block_to_quantize": [["mlp.experts"]]}),
        ("auto-round", {"extra_config": {".*shared_expert.*": {"bits": 16}}}),
    ],
)
def test_a_layer_that_is_not_quantised_has_no_groups_to_cut(weights, listing):
    assert "shared_expert_width" in decide(config("Qwen3.5-35B-A3B", weights), Layout(8)).grown
    assert decide(config("Qwen3.5-35B-A3B", weights, **listing), Layout(8)) is None


_NVFP4 = compressed("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 16})
_MTP = {"speculative_config": '{"method": "mtp", "num_speculative_tokens": 1}'}


@pytest.mark.parametrize(
    ("whole", "flags", "cause"),
    [
        (MODELS["Qwen3-32B"] | {"architectures": ["Gemma2ForCausalLM"]}, {}, "only these families"),
        (MODELS["Qwen3-32B"] | {"quantization_config": {"quant_method": "modelopt"}}, {}, "modelopt weights"),
        (MODELS["Qwen3-32B"] | {"quantization_config": _NVFP4}, {}, "of that scheme"),
        (config("Qwen3-32B", "gptq", desc_act=True), {}, "activation order"),
        (config("Qwen3-32B", "gptq", bits=3), {}, "4 or 8 bits"),
        (config("Qwen3-32B", "gptq", lm_head=True), {}, "quantised embedding or head"),
        (config("Qwen3-32B", "ct-int4", transform_config={"a": 1}), {}, "of that scheme"),
        (
            config("MiniMax-M2", "ct-fp8", kv_cache_scheme={"strategy": "tensor"}),
            {},
            "scales for the KV cache",
        ),
        (config("Qwen3-32B"), {"enable_lora": True}, "--enable-lora"),
        (config("Qwen3-32B"), {"model_impl": "transformers"}, "--model-impl transformers"),
        (config("Qwen3-32B"), {"spec_method": "eagle3", "spec_model": "other"}, "a draft model"),
        (config("Qwen3-32B"), {"decode_context_parallel_size": 3}, "--decode-context-parallel-size"),
        (config("GLM-4.6"), _MTP, "this model's draft layer"),
        (config("GLM-4.6"), {"data_parallel_size": 2}, "data parallelism"),
    ],
)
def test_a_refusal_names_its_cause_and_the_layouts_that_work(whole, flags, cause):
    refusal = decide(whole, Layout.from_flags({"tensor_parallel_size": 6} | flags))
    assert cause in refusal.reason and refusal.sizes == (1, 2, 4, 8)
    assert refusal.fix.endswith("--tensor-parallel-size 2 --pipeline-parallel-size 3")
    assert decide(whole, Layout.from_flags({"tensor_parallel_size": 4} | flags)) is None


@pytest.mark.parametrize(
    "flags",
    [
        _MTP,
        {"speculative_config": {"method": "ngram"}},
        {"load_format": "dummy", "data_parallel_size": 2, "pipeline_parallel_size": 2},
    ],
)
def test_flags_that_padding_works_with(flags):
    assert isinstance(
        decide(config("Qwen3.5-27B"), Layout.from_flags({"tensor_parallel_size": 3} | flags)), Padding
    )


_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 9)
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "re:(", "a"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["bits", "weights", "-:("]), inner)
    ),
    max_leaves=4,
)


@SEEDED
@given(st.sampled_from(list(MODELS)), st.sampled_from(list(FORMATS)), st.integers(2, 8), st.data())
def test_a_damaged_config_raises_nothing(model, weights, ranks, data):
    whole = section = json.loads(json.dumps(config(model, weights)))
    while isinstance(section[key := data.draw(st.sampled_from(sorted(section)))], dict) and data.draw(
        st.booleans()
    ):
        section = section[key]
    section[key] = data.draw(_JSON)
    outcome = decide(whole, Layout(ranks))
    assert outcome is None or (isinstance(outcome, Padding | Refusal) and str(outcome))
