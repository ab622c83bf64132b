"""The lazily padded tensor, and the checkpoints that cannot be padded."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sharding.configs import config
from vllm_overlay.sharding.decide import decide
from vllm_overlay.sharding.families import family_of
from vllm_overlay.sharding.layout import Layout
from vllm_overlay.sharding.padded_tensor import PaddedTensor, pad
from vllm_overlay.sharding.padding import CannotPad
from vllm_overlay.sharding.recipe import Recipe, Run
from vllm_overlay.sharding.tensors import padded_weights

SOURCE = torch.arange(60.0).view(3, 5, 4)
RUNS = (Run(0, 0, 2), Run(0, 3, 2), Run(2, 5, 3))
PADDED = torch.cat([SOURCE[:, :2], torch.ones(3, 1, 4), SOURCE[:, :2], SOURCE[:, 2:], torch.ones(3, 2, 4)], 1)
OPERATIONS = [
    lambda tensor, dim, at: tensor.narrow(dim, at, tensor.shape[dim] - at),
    lambda tensor, dim, at: tensor.narrow(dim, 0, at + 1),
    lambda tensor, dim, at: tensor.chunk(at + 1, dim)[-1],
    lambda tensor, dim, at: tensor.unsqueeze(dim),
    lambda tensor, dim, at: tensor.unbind(dim)[at],
    lambda tensor, dim, at: tensor.select(dim, at),
    lambda tensor, dim, at: tensor.transpose(dim, 0).contiguous(),
    lambda tensor, dim, at: tensor[at::2],
    lambda tensor, dim, at: tensor.to(torch.float64).repeat_interleave(2, dim),
]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(OPERATIONS), max_size=3), st.booleans(), st.data())
def test_it_behaves_as_the_padded_numbers_would(operations, inference, data):
    with torch.inference_mode() if inference else contextlib.nullcontext():
        lazy, full = pad(SOURCE, 1, 10, RUNS, fill=1), PADDED
        for operation in operations:
            dim = data.draw(st.integers(-full.dim(), full.dim() - 1))
            at = data.draw(
                st.integers(0, min(full.shape[dim], len(full) if operation is OPERATIONS[7] else 99) - 1)
            )
            lazy, full = operation(lazy, dim, at), operation(full, dim, at)
        assert torch.equal(torch.full(full.shape, -1.0).copy_(lazy), full.float())


def test_a_shard_without_padding_is_the_checkpoints_own_memory():
    shard = pad(SOURCE, 1, 10, RUNS).narrow(1, 5, 3)
    assert not isinstance(shard, PaddedTensor) and shard.data_ptr() == SOURCE[:, 2:].data_ptr()


def test_vllms_copy_takes_no_detour_through_the_dispatcher(monkeypatch):
    from vllm.model_executor.utils import copy_weight_

    monkeypatch.setattr(PaddedTensor, "__torch_dispatch__", classmethod(lambda *_: pytest.fail("a detour")))
    assert torch.equal(copy_weight_(torch.empty(PADDED.shape), pad(SOURCE, 1, 10, RUNS, fill=1)), PADDED)


def test_a_change_in_place_is_not_lost_in_silence():
    with pytest.raises(RuntimeError, match="in place"):
        pad(SOURCE, 1, 10, RUNS).mul_(2)


def padded(model, weights, name, tensor):
    whole = config(model, weights)
    recipe = Recipe.of(whole, family_of(whole), decide(whole, Layout(3)))
    [(_, result)] = padded_weights([(f"model.layers.1.{name}", tensor)], recipe)
    return result


def test_a_last_block_that_is_incomplete_keeps_its_scale():
    # 10,944 is 85.5 blocks.
    scales = padded("GLM-4.5-Air", "block-fp8", "mlp.down_proj.weight_scale_inv", torch.full((32, 86), 2.0))
    assert scales.clone()[0].tolist() == [2] * 86 + [1]


@pytest.mark.parametrize(
    ("model", "name", "shape"),
    [
        ("GLM-4.5-Air", "mlp.experts.0.down_proj.weight", (4096, 1400)),
        ("GLM-4.5-Air", "mlp.experts.0.down_proj.pre_quant_scale", (1408,)),
        ("GLM-4.5-Air", "mlp.experts.down_proj_blocks", (2, 4096, 44)),
        # 54 padded heads do not fill whole words of eight.
        ("Qwen3.5-27B", "linear_attn.in_proj_a.qweight", (5120, 6)),
    ],
)
def test_a_tensor_that_is_not_understood_stops_the_load(model, name, shape):
    with pytest.raises(CannotPad, match=f"{name}.*--pipeline-parallel-size"):
        padded(model, "awq", name, torch.empty(shape, device="meta"))
