"""The workloads of `bench --serve`: a model, its layout, and the flags of its servers."""

import json
from dataclasses import dataclass, replace

from vllm_overlay.bench import models
from vllm_overlay.bench.trial import REQUESTS, SHORT_PROMPT, Case, Selection
from vllm_overlay.utils.sizes import GIB, cdiv

_CHUNK, _LARGEST_GRAPH = 4096, 512
"""Tokens in a step of a prefill, and in the largest step for which vLLM captures a CUDA graph by default."""
_ACCEPTED = 2
"""Of a step's draft tokens, always. Dummy weights would accept them by chance."""
_CACHE_SLACK, _LARGEST_BLOCK = 1.2, 64
_BYTES_A_RANK = 2 * GIB
"""Room for its CUDA context, NCCL, activations and graphs."""


@dataclass(frozen=True)
class Workload:
    label: str
    """Its rows' `workload`."""
    model: models.Config
    layers: int
    """Enough that a decode step does not wait for the CPU."""
    ranks: int
    prompts: tuple[int, ...] | None = ()
    """None takes those that the user chose."""
    requests: tuple[int, ...] = REQUESTS
    expert_parallel: bool = False
    data_parallel: bool = False
    context_parallel: bool = False
    draft_tokens: int = 0
    eager: bool = False

    def narrowed(self, selection: Selection, ranks: int) -> "Workload":
        period = self.model.get("full_attention_interval", 1)
        return replace(
            self,
            layers=cdiv(selection.layers or self.layers, period) * period,
            ranks=ranks,
            prompts=tuple(selection.prompts) if self.prompts is None else self.prompts,
            requests=self.requests if selection.requests is None else tuple(selection.requests),
        )

    @property
    def case(self) -> Case:
        return Case(
            self.label,
            self.ranks,
            self.model["vocab_size"],
            self.prompts or (),
            self.requests,
            replicas=self.ranks if self.data_parallel else 1,
            layers=self.layers,
            experts=self.model.get("num_local_experts"),
            draft_tokens=self.draft_tokens,
            tokens_a_step=1 + min(self.draft_tokens, _ACCEPTED),
            eager=self.eager,
        )

    @property
    def shards(self) -> int:
        """The tensor-parallel size."""
        return self.ranks // self.case.replicas

    @property
    def takes_dbo(self) -> bool:
        return not self.expert_parallel and "full_attention_interval" not in self.model

    @property
    def config(self) -> models.Config:
        sizes = {"num_hidden_layers": self.layers, "max_position_embeddings": self._context}
        # vLLM splits a context only among ranks that would hold the same KV head.
        return (
            self.model | sizes | ({"num_key_value_heads": self.ranks // 2} if self.context_parallel else {})
        )

    @property
    def flags(self) -> tuple[str, ...]:
        sizes = {
            "--max-model-len": self._context,
            "--max-num-seqs": max(self.requests, default=1),
            "--max-num-batched-tokens": _CHUNK if self.prompts else _CHUNK // 4,
            "--kv-cache-memory-bytes": self.cache_bytes,
        }
        flags = [str(word) for pair in sizes.items() for word in pair]
        flags += ["--load-format", "dummy", "--skip-tokenizer-init"]
        # Kernels then compile in the warm-up, as needed. All of a MoE router's would take over a minute.
        flags += ["--kernel-config.enable_jit_warmup=false"]
        # From Hopper on, stock would sum in its peers' memory through FlashInfer.
        flags += ["-cc.pass_config.fuse_allreduce_rms=false"]
        flags += ["--enforce-eager"] if self.eager else ["--cudagraph-capture-sizes", *map(str, self._graphs)]
        flags += ["--enable-expert-parallel"] * self.expert_parallel
        flags += ["--decode-context-parallel-size", "2"] * self.context_parallel
        if self.draft_tokens:
            drafts = {
                "method": "mtp",
                "num_speculative_tokens": self.draft_tokens,
                "rejection_sample_method": "synthetic",
                "synthetic_acceptance_length": self.case.tokens_a_step,
            }
            flags += ["--speculative-config", json.dumps(drafts)]
        return tuple(flags)

    @property
    def weight_bytes(self) -> int:
        return models.weight_bytes(self.config, self.shards, self.case.replicas, bool(self.draft_tokens))

    @property
    def cache_bytes(self) -> int:
        """One rank's KV cache: for the longest prompt or the largest batch, and a request to spare."""
        longest, short = (
            models.cache_bytes(self.config, self.shards, tokens + _LARGEST_BLOCK, self.draft_tokens)
            for tokens in (self._context, self._short_request)
        )
        return int(_CACHE_SLACK * (max(longest, max(self.requests, default=0) * short) + short))

    @property
    def bytes_a_rank(self) -> int:
        return self.weight_bytes + self.cache_bytes + _BYTES_A_RANK

    @property
    def _short_request(self) -> int:
        return SHORT_PROMPT + self.case.reply_tokens + self.draft_tokens

    @property
    def _context(self) -> int:
        """At least a chunk, as vLLM warms up with one."""
        return cdiv(max((_CHUNK, *(self.prompts or ()))) + 1, 256) * 256

    @property
    def _graphs(self) -> list[int]:
        """The sizes of the steps that are timed. The profile's has one request."""
        sizes = {count * width for count in (1, *self.requests) for width in (1, 1 + self.draft_tokens)}
        if self.context_parallel:
            return [max(sizes)]  # With several sizes, vLLM's warm-up faults on Hopper.
        return sorted(sizes | {cdiv(size, 16) * 16 for size in self.prompts or () if size <= _LARGEST_GRAPH})


WORKLOADS = {
    "hybrid": Workload("hybrid", models.QWEN3_5_27B, 32, 2, prompts=None),
    "dense": Workload("dense", models.QWEN3_32B, 16, 2, prompts=None),
    "moe": Workload("moe", models.MINIMAX_M2, 28, 8, prompts=None, requests=(1, 4, 32), expert_parallel=True),
    "hybrid-draft": Workload("hybrid", models.QWEN3_5_27B, 32, 2, requests=(1, 8), draft_tokens=3),
    "dense-dcp": Workload("dense-dcp", models.QWEN3_32B, 16, 8, requests=(1,), context_parallel=True),
    "moe-dp": Workload(
        "moe-dp", models.MINIMAX_M2, 28, 4, requests=(1,), expert_parallel=True, data_parallel=True
    ),
    "moe-no-ep": Workload("moe-no-ep", models.MINIMAX_M2, 28, 8, prompts=None),
    "moe-eager": Workload("moe", models.MINIMAX_M2, 28, 2, requests=(1,), eager=True),
}


def choose(selection: Selection, gpus: int) -> list[Workload]:
    """The workloads to run. On several GPUs, none has more ranks than GPUs unless the user says so."""
    most = 1 << gpus.bit_length() - 1 if gpus > 1 else 8
    return [
        workload.narrowed(selection, ranks)
        for workload in map(WORKLOADS.__getitem__, dict.fromkeys(selection.workloads or WORKLOADS))
        for ranks in sorted(set(selection.ranks or [min(workload.ranks, most)]))
    ]
