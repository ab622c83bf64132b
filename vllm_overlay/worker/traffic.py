"""What each of vLLM's groups will send, worked out from the server's configuration.

vLLM names a group by its kind: "tp", "dcp" for decode context parallelism, "dp" for the same rank of every
data-parallel replica, and "ep" for all ranks that hold experts.
"""

from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from vllm_overlay.collectives.algorithms.algorithm import LARGE_BYTES
from vllm_overlay.collectives.ops.collective import Shapes
from vllm_overlay.collectives.ops.registry import COLLECTIVES
from vllm_overlay.collectives.runtime.launcher import FORMATS
from vllm_overlay.sharding.cuts import padded_vocabulary
from vllm_overlay.utils.sizes import cdiv

_REQUESTS = (1, 2, 4, 8, 16, 32, 64)
"""The batches whose decode steps are timed. vLLM captures a graph for each."""
_GATHERING_ALL_TO_ALLS = ("naive", "allgather_reducescatter")


def is_used(kind: str, config: VllmConfig | None) -> bool:
    """Whether a group calls collectives of ours in a step. vLLM makes groups of every kind, used or not."""
    if kind == "tp" or not config or not config.model_config:
        return kind == "tp"
    parallel = config.parallel_config
    if kind == "dcp":
        return not (parallel.dcp_comm_backend == "a2a" and parallel.dcp_q_replicate)
    # A fault-tolerant server outlives a replica, and a stop of our kernels is for good.
    if not config.model_config.is_moe or parallel.data_parallel_size < 2 or parallel.enable_fault_tolerance:
        return False
    # Large uneven steps go to NCCL, so batch invariance needs it for the small ones too.
    if parallel.all2all_backend not in _GATHERING_ALL_TO_ALLS or envs.VLLM_BATCH_INVARIANT:
        return False
    # As AgRsAll2AllManager chooses. Only the built model shows if it heeds `use_sequence_parallel_moe`.
    with_prefill_shards = parallel.enable_expert_parallel and parallel.prefill_context_parallel_size > 1
    if kind == "ep":
        return bool(with_prefill_shards or parallel.use_sequence_parallel_moe)
    return kind == "dp" and not with_prefill_shards


def shapes(kind: str, config: VllmConfig | None, ranks: int, fuse_norm: bool) -> Shapes:
    """The rows that the group sends, and the collectives that it never calls."""
    calls = _calls(kind, config, fuse_norm)
    unused = tuple(each.name for each in COLLECTIVES if each.name not in calls)
    model = config and config.model_config
    if not config or not model or not model.get_hidden_size() or model.dtype not in FORMATS:
        return Shapes(unused=unused)
    widths = qk_norm_widths(config, ranks) if kind == "tp" else None
    shares = (widths[0] // ranks, widths[1] // ranks) if widths else None
    return Shapes(_width(kind, model, config.parallel_config), model.dtype, shares, unused=unused)


def decode_sizes(kind: str, config: VllmConfig | None, ranks: int) -> dict[str, tuple[int, ...]]:
    """By collective, the bytes of its longer tensor in a decode step of the model or of its draft model."""
    if not config or not config.model_config:
        return {}
    parallel, most = config.parallel_config, config.scheduler_config.max_num_seqs
    queries = config.uniform_decode_query_len
    steps = [(config.model_config, queries)]
    if draft := _draft_model(kind, config):
        # It first reads the tokens that were verified, and then makes one at a time.
        steps += [(draft, queries), (draft, 1)]
    rows, logits = set(), set()
    for model, tokens_a_request in steps:
        for requests in _REQUESTS:
            tokens = min(requests, most) * tokens_a_request
            if kind in ("dp", "ep"):  # Every replica pads to one count, which its ranks in the group share.
                tokens = ranks * cdiv(tokens, ranks // parallel.data_parallel_size)
            rows.add(tokens * _width(kind, model, parallel) * model.dtype.itemsize)
            if kind == "tp":
                logits.add(tokens * padded_vocabulary(model.get_vocab_size(), ranks) * model.dtype.itemsize)
    sizes = {each.name: rows for each in COLLECTIVES}
    # Larger ones would spend the time that the sizes of prefill need, and are decided with those.
    sizes["all_gather"] = rows | {size for size in logits if size < LARGE_BYTES}
    return {name: tuple(sorted(own - {0})) for name, own in sizes.items()}


def is_checked(kind: str, config: VllmConfig, ranks: list[int]) -> bool:
    """Whether a rank that returns tokens is in this group, and so sees its stop before they leave."""
    parallel = config.parallel_config
    if kind != "tp" and parallel.distributed_executor_backend == "external_launcher":
        return False  # Every rank returns tokens, whichever groups it is in.
    # Ranks go by replica, stage, prefill shard and place. The first of each replica's last stage answers.
    stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    replica = stage * parallel.pipeline_parallel_size
    return any(rank % replica == replica - stage for rank in ranks)


def qk_norm_widths(config: VllmConfig | None, ranks: int) -> tuple[int, int] | None:
    """The widths of Q and K summed over the ranks, if the model norms them across ranks."""
    model = config and config.model_config
    if not model or "MiniMaxM2ForCausalLM" not in model.architectures:
        return None
    head = model.get_head_size()
    return model.hf_text_config.num_attention_heads * head, max(model.get_total_num_kv_heads(), ranks) * head


def _calls(kind: str, config: VllmConfig | None, fuse_norm: bool) -> set[str]:
    """The collectives of ours that a group may call."""
    if kind == "tp":
        return {each.name for each in COLLECTIVES} - {"all_gatherv"} - (set() if fuse_norm else {"add_norm"})
    if kind != "dcp":
        return {"all_gatherv", "reduce_scatter"}
    sums_all_heads = config and config.parallel_config.prefill_context_parallel_size > 1
    return {"all_gather", "reduce_scatter"} | ({"all_reduce"} if sums_all_heads else set())


def _width(kind: str, model: Any, parallel: Any) -> int:
    """The numbers in a token's row. Under context parallelism that is the query heads of the whole group."""
    if kind != "dcp":
        return int(model.get_hidden_size())
    heads = model.get_num_attention_heads(parallel) * parallel.decode_context_parallel_size
    return int(heads * model.get_head_size())


def _draft_model(kind: str, config: VllmConfig) -> Any:
    """The draft model's configuration, if there is one and it sends anything in this group."""
    speculative = config.speculative_config
    draft = speculative and speculative.draft_model_config
    if not draft or draft is config.model_config:  # Methods with no model, such as n-grams, name the target.
        return None
    if kind in ("dp", "ep"):
        return draft if draft.is_moe else None
    return draft if speculative.draft_tensor_parallel_size != 1 else None
