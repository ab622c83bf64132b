"""Traces vLLM's own models as it would for two RTX 3090s, with no GPU and no weights, and cuts their pieces.

usage: python -m tests.overlap.real_models FOLDER      Prints each model's pieces: "cut", or why not.
"""

import json
import sys
from pathlib import Path

from tests.fit import configs
from tests.sharding.configs import FORMATS
from vllm_overlay.fit.sizing import absent_gpu
from vllm_overlay.machine.model import Gpu

QWEN3 = configs.LLAMA_8B | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 128}
MODELS = {
    "dense": (QWEN3, ()),
    "dense, a later stage": (QWEN3, ("-pp", "2")),
    "Transformers back end": (configs.LLAMA_8B, ()),
    "MoE": (configs.MINIMAX_M2 | {"quantization_config": None}, ("--enable-expert-parallel",)),
    "GPTQ by Marlin": (QWEN3 | {"quantization_config": FORMATS["gptq"]}, ()),
    "compressed-tensors by Marlin": (QWEN3 | {"quantization_config": configs.INT4}, ()),
    "MoE, FP8 by Marlin": (configs.MINIMAX_M2, ("--enable-expert-parallel",)),
}


class _Traced(BaseException):
    pass


def pieces(folder, flags):
    import torch
    from vllm import ir
    from vllm.compilation.backends import split_graph
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
    from vllm.distributed import get_tp_group
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.linear import LinearBase

    from vllm_overlay.fit.sizing import dry_build, measure
    from vllm_overlay.fit.sizing.model import parse
    from vllm_overlay.overlap.cut import communicates, find_cut

    config = measure.configure(parse([str(folder), "-tp", "2", "--max-model-len", "4096", *flags]), {})
    found, stage = [], config.parallel_config.pipeline_parallel_size - 1

    def backend(module, _):
        for item in split_graph(module, config.compilation_config.splitting_ops)[1]:
            if not item.is_splitting_graph and communicates(item.graph.graph):
                cut = find_cut(item.graph.graph)
                found.append(cut if isinstance(cut, str) else "cut")
        raise _Traced

    with dry_build.as_rank(config, stage), ir.enable_torch_wrap(True), torch.no_grad():
        get_tp_group().use_custom_op_call = True
        model, _ = dry_build.build(config, config.model_config)
        for each in model.modules():
            if isinstance(each, TorchCompileWithNoGuardsWrapper):
                each.do_not_compile = True  # It is traced from outside, with this backend.
            if config.quant_config and isinstance(each, LinearBase):
                with dry_build.META, dry_build.NoDevice():
                    each.quant_method.process_weights_after_loading(each)
        # The embedding's kernel is in vLLM's CUDA library, which does not load without a driver.
        embedded = torch.zeros(37, config.model_config.get_hidden_size(), device="meta")
        positions = torch.zeros(37, dtype=torch.int64, device="meta")
        handed_on = stage and model.make_empty_intermediate_tensors(37, torch.bfloat16, "meta")
        for tensor in (embedded, positions, *(handed_on.tensors.values() if stage else ())):
            torch._dynamo.mark_dynamic(tensor, 0)
        torch._dynamo.reset()
        try:
            with set_forward_context(None, config):
                torch.compile(model.forward, backend=backend, fullgraph=True)(
                    None, positions, handed_on or None, embedded
                )
        except _Traced:
            return found


if __name__ == "__main__":
    absent_gpu.describe(Gpu(0, "NVIDIA GeForce RTX 3090", compute_capability=(8, 6), memory_bytes=24 << 30))
    absent_gpu.install()
    for name, (values, flags) in MODELS.items():
        (folder := Path(sys.argv[1], name)).mkdir()
        layers = {"num_hidden_layers": 4 if "-pp" in flags else 2}
        (folder / "config.json").write_text(json.dumps({k: v for k, v in (values | layers).items() if v}))
        print("pieces", json.dumps([name, pieces(folder, flags)]), flush=True)
