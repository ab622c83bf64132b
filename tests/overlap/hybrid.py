"""What test_hybrid.py does on each rank: vLLM's Qwen3.5 for NVIDIA GPUs, with torch in its kernels' place."""

import cProfile
import json
import pstats
import threading
from types import SimpleNamespace

import torch

from tests.overlap import streams
from tests.overlap.model import WIDTH, shrink_calibration
from tests.sharding.checkpoints import SMALL

_HEAD = 16
CONFIG = SMALL["qwen3.5"]["text_config"] | {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), _HEAD),
}
CONFIG["rope_parameters"] = CONFIG["rope_parameters"] | {"mrope_section": [2, 1, 1]}
attended, faults = [], []


def import_model():
    import vllm.models.qwen3_5.nvidia.model  # noqa: F401


def _mix(values):
    """Every token depends on all before it."""
    attended.append(len(values))
    if "attention" in faults:
        raise ZeroDivisionError("planted")
    return values.float().cumsum(0).div(3).tanh().to(values.dtype)


def _replace_kernels():
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.model_executor.models import qwen3_next
    from vllm.models.qwen3_5.nvidia import model

    def linear_core(_, mixed_qkv, b, a, core_attn_out):
        values = mixed_qkv[:, -core_attn_out[0].numel() :].view(core_attn_out.shape)
        core_attn_out.copy_(_mix(values * (a * b).tanh()[..., None]))

    def add_norm(x, residual, weight, epsilon):
        total = x if residual is None else residual.add_(x)
        return torch.nn.functional.rms_norm(total, weight.shape, weight + 1, epsilon)

    def gate(output, gates):
        if threading.current_thread().name.partition("-")[0] in faults:
            raise ZeroDivisionError("planted")
        return output * gates.sigmoid()

    Attention.__init__ = lambda self, *_, **__: torch.nn.Module.__init__(self)
    Attention.forward = lambda _, q, k, v: _mix(q * (k * v).repeat(1, q.shape[1] // k.shape[1]))
    QwenGatedDeltaNetAttention._forward_core = linear_core
    QwenGatedDeltaNetAttention._rms_norm_gated_cuda = lambda _, x, z, out: out.copy_(x * z.sigmoid())
    model.gemma_add_rms_norm, qwen3_next.fused_sigmoid_gate_mul = add_norm, gate
    model.fused_gdn_gated_rms_norm = lambda x, z, out, **_: out.copy_(x * z.sigmoid())
    linear.dispatch_unquantized_gemm = lambda *_, **__: lambda _, *given: torch.nn.functional.linear(*given)
    return model


def _build(rank, folder, stage):
    from vllm import ModelRegistry
    from vllm.config import ModelConfig, get_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    current_platform.current_device = lambda: "cpu"
    module, config = _replace_kernels(), get_current_vllm_config()
    (folder := folder / str(rank.number)).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    ModelRegistry.register_model("Qwen3_5ForCausalLM", module.Qwen3_5ForCausalLM)
    config.model_config = ModelConfig(str(folder), skip_tokenizer_init=True)
    config.compilation_config.custom_ops = ["none"]
    # With FlashInfer installed, a layer leaves its all-reduces to the next norm. Stages never do.
    module.flashinfer_trtllm_fused_allreduce_norm = object()
    if stage:
        config.parallel_config.pipeline_parallel_size = 3
        module.get_pp_group = lambda: SimpleNamespace(is_first_rank=False, is_last_rank=False)
    with set_default_torch_dtype(torch.bfloat16):
        model = module.Qwen3_5Model(vllm_config=config, prefix="model")
    for name, weight in model.named_parameters():
        random = torch.Generator().manual_seed(0 if "norm" in name else rank.number)
        weight.data.copy_(torch.randn(weight.shape, generator=random) / 8)
    for each in model.modules():
        for kernel in vars(each).keys() & {"use_fused_qk_norm_rope_gate", "use_fused_embedding"}:
            setattr(each, kernel, False)
    return config, model


def start(rank, folder, case, gain=True):
    """Gives a function that runs a step, what it gave before overlap began, and the last step's events."""
    from vllm.forward_context import set_forward_context
    from vllm.sequence import IntermediateTensors
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

    from vllm_overlay.worker import startup

    config, model = _build(rank, folder, case == "stage")
    shrink_calibration(rank, config, gain)
    events, linear = streams.install(rank.cuda), [layer.linear_attn for layer in model.layers[::2]]
    if case == "drafts":
        model.aux_hidden_state_layers = (0, 2)
        for each in linear:
            each.enable_fused_gdn_spec_decode = True
            each._can_use_fused_gdn_mtp_decode = lambda _: False

    def step(tokens):
        random = torch.Generator().manual_seed(tokens)
        hidden, residual = torch.randn(2, tokens, WIDTH, generator=random).bfloat16()
        positions = torch.randint(99, (3, tokens + 1), generator=random)[:, :tokens]
        given = {
            "images": {"inputs_embeds": hidden},
            "stage": {
                "intermediate_tensors": IntermediateTensors({"hidden_states": hidden, "residual": residual})
            },
        }.get(case, {"input_ids": positions[0] * 10, "positions": positions[1]})
        metadata = object.__new__(GDNAttentionMetadata)
        metadata.num_actual_tokens = tokens
        events.clear()
        attended.clear()
        with torch.inference_mode(), set_forward_context({each.prefix: metadata for each in linear}, config):
            result = model(**{"input_ids": None, "positions": positions} | given)
        return result.tensors if case == "stage" else result

    whole = {tokens: step(tokens) for tokens in (37, 11)}
    startup.begin_serving(SimpleNamespace(get_model=lambda: torch.nn.Sequential(model)))
    return step, whole, events


def same_in_halves(rank, folder, case):
    """Returns the log, and for each step the tokens that its attentions saw, and its order of events."""
    step, whole, events = start(rank, folder, case)
    seen = {}
    for tokens, expected in whole.items():
        torch.testing.assert_close(step(tokens), expected, atol=0.05, rtol=0.02)
        seen[tokens] = attended.copy(), " ".join(events)
    return rank.log[1:], seen


def overlap_in_a_step(rank, folder, gain):
    """Whether a long step calls any of overlap's code."""
    step, _, _ = start(rank, folder, "text", gain)
    with cProfile.Profile() as profile:
        step(37)
    return any("vllm_overlay/overlap/" in file for file, _, _ in pstats.Stats(profile).stats)


def with_faults(rank, folder):
    """Fails in each half's thread, and where they meet. Returns the errors. The next step must be right."""
    step, whole, _ = start(rank, folder, "text")
    errors = []
    for place in ("MainThread", "overlay", "attention"):
        faults[:] = [place]
        try:
            step(37)
        except ZeroDivisionError as error:
            errors.append(str(error))
        faults.clear()
        torch.testing.assert_close(step(37), whole[37], atol=0.05, rtol=0.02)
    return errors
