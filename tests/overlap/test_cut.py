"""Which graphs can be cut by tokens, and that the joined halves are what the whole would have been."""

import importlib
import json
import subprocess
import sys

import pytest
import torch

from tests.support.packaging import CHECKOUT
from vllm_overlay.overlap import halves
from vllm_overlay.overlap.cut import Cut, find_cut

TABLE, BUFFER = torch.randn(50, 8), torch.zeros(50, 8)


def traced(function):
    """Dynamo's graph of function(x, positions), and the arguments that the graph takes."""
    seen = []

    def backend(module, _):
        return lambda *arguments: seen.append((module, arguments)) or module(*arguments)

    x, positions = torch.randn(12, 8), torch.arange(12)
    for tensor in (x, positions):
        torch._dynamo.mark_dynamic(tensor, 0)
    torch._dynamo.reset()
    torch.compile(function, backend=backend, fullgraph=True)(x, positions)
    return seen[0]


def like_a_layer(x, positions):
    q, k = (x + TABLE[positions]).relu().chunk(2, dim=1)
    output = torch.empty(x.shape[0], 8)
    return q.view(-1, 2, 2), k, output, output.view(-1, 2, 4), x[:, 2:], x.mul_(2)[None]


def test_the_joined_halves_have_the_wholes_values_strides_and_shared_memory():
    module, arguments = traced(like_a_layer)
    cut = find_cut(module.graph)
    assert isinstance(cut, Cut) and cut.blank == {2, 3} and halves.count_tokens(cut, arguments) == 12
    whole = module(*(each.clone() if isinstance(each, torch.Tensor) else each for each in arguments))
    parts = (module(*halves.take(cut, arguments, tokens)) for tokens in (range(8), range(8, 12)))
    joined = halves.join(cut, *parts)
    for place, (found, expected) in enumerate(zip(joined, whole, strict=True)):
        assert found.shape == expected.shape and found.squeeze().stride() == expected.squeeze().stride()
        assert place in cut.blank or torch.equal(found, expected)
    joined[3].fill_(7)
    assert (joined[2] == 7).all()


def fp4_scales(x, _):
    from vllm._custom_ops import create_fp4_scale_tensor

    return create_fp4_scale_tensor(x.shape[0], 64, x.device, True).view(torch.float8_e4m3fn)


def fp8_scales(x, _):
    return torch.empty_strided((x.shape[0], 2), (1, (x.shape[0] + 3) // 4 * 4))


@pytest.mark.parametrize("scales", [fp4_scales, fp8_scales])
def test_scales_in_whole_tiles_may_stay_within_a_piece_but_not_leave_it(scales):
    importlib.import_module("vllm._custom_ops")  # Dynamo cannot trace its first import.
    within, _ = traced(lambda x, positions: (scales(x, positions), x + 1)[1])
    assert any("empty" in node.name for node in within.graph.nodes)
    assert isinstance(find_cut(within.graph), Cut)
    leaving, _ = traced(lambda x, positions: (scales(x, positions), x + 1))
    assert "one after another" in find_cut(leaving.graph)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, _: x / x.abs().amax(), "amax sums over the tokens"),
        (lambda x, _: x.cumsum(0), "cumsum mixes tokens"),
        (lambda x, _: x.roll(1, 0), "roll mixes tokens"),
        (lambda x, _: torch.cat([x[:1], x[:-1]]), "getitem sums over the tokens"),
        (lambda x, _: x[::4], "getitem mixes tokens"),
        (lambda x, _: x[: x.shape[0] // 4 * 4], "getitem mixes tokens"),
        (lambda x, _: torch.nn.functional.pad(x, (0, 0, (len(x) + 7) // 8 * 8 - len(x), 0)), "pad mixes"),
        (lambda x, _: x @ x.T, "matmul mixes tokens"),
        (lambda x, positions: x[positions], "getitem mixes tokens"),
        (lambda x, _: x + torch.arange(x.shape[0])[:, None], "arange depends on a token's place"),
        (lambda x, _: BUFFER[: x.shape[0]].copy_(x), "getitem depends on a token's place"),
        (lambda x, _: x.T.contiguous(), "does not hold its tokens one after another"),
    ],
)
def test_a_graph_in_which_tokens_meet_has_no_cut(function, reason):
    assert reason in find_cut(traced(function)[0].graph)


def test_an_operator_of_vllms_that_is_not_known_has_no_cut():
    library = torch.library.Library("vllm", "FRAGMENT")
    library.define("reads_the_step(Tensor x) -> Tensor")
    library.impl("reads_the_step", torch.clone, "CompositeExplicitAutograd")
    module, _ = traced(lambda x, _: torch.ops.vllm.reads_the_step(x))
    assert find_cut(module.graph) == "vLLM's operator reads_the_step may read the whole step"


def test_every_piece_of_vllms_own_models_has_a_cut(tmp_path):
    command = [sys.executable, "-m", "tests.overlap.real_models", tmp_path]
    lines = subprocess.check_output(command, cwd=CHECKOUT, text=True).splitlines()
    found = dict(json.loads(line.partition("pieces ")[2]) for line in lines if "pieces [" in line)
    two_layers = ["cut", "cut"]
    assert found == {
        "dense": two_layers,
        "dense, a later stage": two_layers,
        "Transformers back end": two_layers,
        "MoE": ["cut", *two_layers],
        "GPTQ by Marlin": two_layers,
        "compressed-tensors by Marlin": two_layers,
        "MoE, FP8 by Marlin": ["cut", *two_layers],
    }
