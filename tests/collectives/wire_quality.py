"""What each wire does to a trained model: its KL divergence from float32, and how much of its traffic packs.

usage: python -m tests.collectives.wire_quality RANKS MODEL ...

The model runs in transformers, with each layer's two sums split as tensor parallelism splits them. The
command sums by the CPU's references, which the kernels equal bit for bit. test_wires.py uses the kernels.
"""

import json
import sys
from functools import partial

import torch
import transformers

from tests.support.packaging import CHECKOUT
from vllm_overlay.collectives import reference
from vllm_overlay.collectives.algorithms import narrow_wire
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE

_TEXTS, TOKENS = ("LICENSE", "csrc/mailbox.cuh"), 1024


def share_that_packs(numbers):
    """The share of the tiles of bf16 `numbers` whose exponents lie within 15 of their largest."""
    exponents = numbers.reshape(-1, 32).view(torch.int16) >> 7 & 0xFF
    return float((exponents.amax(1) - exponents.amin(1) < 16).float().mean())


def _split(layer, ranks, all_reduce, inputs):
    shares = zip(inputs.chunk(ranks, -1), layer.weight.chunk(ranks, -1), strict=True)
    parts = [(x.float() @ weight.float().T).to(inputs.dtype) for x, weight in shares]
    return all_reduce([part.flatten() for part in parts]).view_as(parts[0])


@torch.no_grad()
def measure(name, ranks, wires, device="cpu", dummy=False):
    """`wires` sum the ranks' parts. Returns each one's mean KL divergence, and the share that packs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [tokenizer.encode((CHECKOUT / text).read_text(encoding="utf-8"))[:TOKENS] for text in _TEXTS]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    if dummy:
        from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

        for weight in model.parameters():
            initialize_single_dummy_weight(weight)

    def log_probabilities():
        return model(torch.tensor(texts, device=device)).logits.float().log_softmax(-1)

    def watched(all_reduce, parts):
        packs.extend(map(share_that_packs, parts))
        return all_reduce(parts)

    truth, packs, found = log_probabilities(), [], {}
    for weight in model.parameters():  # The rotary frequencies stay in float32, as vLLM's do.
        weight.data = weight.data.bfloat16()
    for wire, all_reduce in wires.items():
        for path, layer in model.named_modules():
            if path.endswith(("o_proj", "down_proj")):
                layer.forward = partial(_split, layer, ranks, partial(watched, all_reduce))
        found[wire] = float((truth.exp() * (truth - log_probabilities())).sum(-1).mean())
    return found | {"packs": sum(packs) / len(packs)}


def by_the_kernels(rank, name):
    mailboxes = rank.mailboxes()

    def all_reduce(wire, parts):
        transfers = narrow_wire.algorithms(wire, mailboxes, rank.copy_engine.memory)
        result = torch.empty_like(parts[0])
        ALL_REDUCE.large_algorithms(mailboxes, transfers)[0].run(parts[rank.number], result)
        return result

    wires = {"exact": partial(all_reduce, narrow_wire.PACKED), "int8": partial(all_reduce, narrow_wire.INT8)}
    return measure(name, rank.size, wires, rank.device)


if __name__ == "__main__":
    references = {"exact": reference.all_reduce, "int8": reference.all_reduce_in_int8}
    for model in sys.argv[2:]:
        found = measure(model, int(sys.argv[1]), references)
        dummy = measure(model, int(sys.argv[1]), {"exact": reference.all_reduce}, dummy=True)
        print(json.dumps({"model": model, **found, "packs_with_dummy_weights": dummy["packs"]}), flush=True)
