"""Estimates of what a GPU holds besides weights and KV cache.

The tensors' shapes follow vLLM's model runner. The constants stand for what the driver and its libraries
take, which no config shows. scripts/fit_check sets each term beside vLLM's own measurement.
"""

from vllm_overlay.fit.sizes import Sizes, Stage
from vllm_overlay.utils.sizes import GIB, MIB

_PROMPT_LOGIT_ROWS = 1024
"""vLLM's warm-up asks for prompt logprobs, which it computes this many tokens at a time."""
_TOP_K_ROWS = 128
"""The top-k kernel keeps a row of scratch for each SM."""
_GRAPH_BYTES_A_LAYER = 100 << 10
HOST_SHARE = 0.08
"""What the server leaves of memory that is the host's too: as vLLM does with a cache of fixed size."""


def driver_reserve(memory_bytes: int) -> int:
    """What the driver keeps: nvidia-smi counts it, but not CUDA's total, of which the budget is a share."""
    return min(480 * MIB, memory_bytes // 40)


def context(sizes: Sizes, memory_bytes: int) -> int:
    """The CUDA context and NCCL. They precede vLLM's snapshot, so they come out of no budget."""
    return min(600 * MIB, 200 * MIB + memory_bytes // 200) + (400 * MIB if sizes.gpu_count > 1 else 0)


def runtime(sizes: Sizes, stage: Stage) -> int:
    """What stays allocated: kernels, libraries' workspaces, the layers' shared one, the sampler's state."""
    # On several GPUs, the further 200 MiB hold our collectives' buffers too, which are under 64.
    libraries = (200 if sizes.gpu_count == 1 else 400) * MIB
    experts = sizes.batch_tokens * stage.expert_width * sizes.value_bytes
    rows = sizes.batch_sequences
    workspace = max(experts, rows * stage.saved_state_bytes)
    sampler = (rows + min(rows, _TOP_K_ROWS)) * sizes.vocab_size * 4 + rows * sizes.vocab_size // 4
    return libraries + stage.buffer_bytes + workspace + (sampler if stage.samples else 0)


def activations(sizes: Sizes, stage: Stage) -> int:
    """The peak of the largest step: the encoder's, or the language model's beside the encoder's outputs."""
    return max(stage.encoder_bytes, stage.encoder_cache_bytes + _language_model(sizes, stage))


def _language_model(sizes: Sizes, stage: Stage) -> int:
    forward = _forward(sizes, stage, sizes.batch_tokens) + stage.latent_context_values * sizes.value_bytes
    if not stage.samples:
        return forward
    # Gathering logits from several ranks makes one more copy of them.
    logit_row = sizes.vocab_size * sizes.value_bytes * (1 if sizes.tensor_parallel == 1 else 2)
    sampling = sizes.batch_sequences * (logit_row + sizes.vocab_size * 4)
    prompt = min(_PROMPT_LOGIT_ROWS, sizes.batch_tokens) * logit_row if sizes.measured_cache else 0
    return max(forward, sizes.batch_tokens * sizes.hidden_size * sizes.value_bytes + max(sampling, prompt))


def graphs(sizes: Sizes, stage: Stage) -> int:
    """One pool of activations that all graphs share, and the driver's record of each kernel in each."""
    if not sizes.graph_sizes:
        return 0
    records = len(sizes.graph_sizes) * stage.layers * _GRAPH_BYTES_A_LAYER * (2 if stage.expert_width else 1)
    pool = 2 * _forward(sizes, stage, max(sizes.graph_sizes)) + sizes.graph_sizes[-1] * stage.split_bytes
    return 64 * MIB + pool + records


def margin(sizes: Sizes, activation_bytes: int) -> int:
    """What vLLM leaves free on the GPU whatever the budget, when it sizes the cache after warm-up."""
    return max(GIB, activation_bytes * 3 // 4) if sizes.measured_cache else 0


def _forward(sizes: Sizes, stage: Stage, tokens: int) -> int:
    """The input, residual, normed input and output, and an MLP's gate and up beside their product."""
    return tokens * (4 * sizes.hidden_size + stage.linear_width * 3 // 2) * sizes.value_bytes
