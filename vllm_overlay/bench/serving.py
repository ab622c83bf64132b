"""Times `vllm serve` beside stock vLLM, on a MiniMax-M2 with few experts and dummy weights."""

import random
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from vllm_overlay.bench import fleet, profile
from vllm_overlay.bench.all_reduce import choose_rank_counts, describe_run
from vllm_overlay.bench.server import Server, ServerFailed
from vllm_overlay.patching import engine
from vllm_overlay.patching.diff import load_patches
from vllm_overlay.patching.installation import Installation

_EXPERTS, _VOCABULARY, _CONTEXT = 2, 4096, 2048
_REQUESTS = (1, 4, 32)
_STEPS, _SHORT_PROMPT, _LONG_PROMPT, _REPEATS = 48, 8, 2000, 2
_KV_BYTES_A_LAYER = 4096 * (_CONTEXT + 512)
_SIDES = {"overlay": False, "stock": True}
_LOG_LINES = 30


def benchmark(
    rank_counts: Sequence[int] | None, layers: int, together: bool, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Eager mode is timed at the fewest ranks, where the host's share of a step is largest."""
    rank_counts = choose_rank_counts(rank_counts)
    installation = Installation.find()
    if engine.apply(installation, load_patches()):
        progress(f"patched vLLM in {installation.package}")
    pairs = [*((ranks, False) for ranks in rank_counts), (min(rank_counts), True)]
    report: dict[str, Any] = describe_run(rank_counts) | {"layers": layers, "experts": _EXPERTS}
    report |= {"groups": [], "rows": [], "eager_rows": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _save_config(folder / "model", layers)
        for wave in [pairs] if together else [[pair] for pair in pairs]:
            members = {
                _name(*pair, side): _member(folder / "model", layers, *pair, stock)
                for pair in wave
                for side, stock in _SIDES.items()
            }
            progress(f"starting {', '.join(members)}")
            with fleet.start(members, folder, lambda _: None) as servers:
                for member, server in servers.items():
                    _await(member, server)
                for ranks, eager in wave:
                    progress(f"timing {_name(ranks, eager, 'servers')}")
                    sides = {side: servers[_name(ranks, eager, side)] for side in _SIDES}
                    for requests in _REQUESTS[:1] if eager else _REQUESTS:
                        row = _row(ranks, requests, sides)
                        progress(_in_words(row))
                        report["eager_rows" if eager else "rows"].append(row)
                    if not eager:
                        report["groups"].append(_group(folder, ranks, sides))
                        progress(_in_words(report["groups"][-1]))
    return report


def _name(ranks: int, eager: bool, side: str) -> str:
    return f"tp{ranks}{'-eager' if eager else ''}-{side}"


def _in_words(facts: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in facts.items())


def _save_config(folder: Path, layers: int) -> None:
    """transformers' defaults are the real model's widths."""
    import transformers

    sizes = {"num_hidden_layers": layers, "vocab_size": _VOCABULARY, "max_position_embeddings": _CONTEXT}
    experts = {"num_local_experts": _EXPERTS, "num_experts_per_tok": _EXPERTS, "scoring_func": "sigmoid"}
    rest = {
        "rotary_dim": 64,
        "use_routing_bias": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "dtype": "bfloat16",
    }
    config = sizes | experts | rest | {"architectures": ["MiniMaxM2ForCausalLM"]}
    transformers.MiniMaxM2Config(**config).save_pretrained(folder)


def _member(model: Path, layers: int, ranks: int, eager: bool, stock: bool) -> fleet.Member:
    flags = (
        *("--load-format", "dummy", "--skip-tokenizer-init", "--max-num-seqs", str(max(_REQUESTS))),
        *("--kv-cache-memory-bytes", str(layers * _KV_BYTES_A_LAYER // ranks)),
        *(("--enforce-eager",) if eager else ("--cudagraph-capture-sizes", *map(str, _REQUESTS))),
    )
    return fleet.Member(model, ranks, stock, flags)


def _await(name: str, server: Server) -> None:
    try:
        server.wait_until_ready()
    except ServerFailed as error:
        lines = [line for line in server.log.splitlines() if "Error" in line] or server.log.splitlines()
        raise ServerFailed("\n".join([f"{name}: {error} From its log:", *lines[-_LOG_LINES:]])) from None


def _row(ranks: int, requests: int, sides: dict[str, Server]) -> dict[str, Any]:
    speeds = {f"{side}_tokens_per_s": _tokens_a_second(server, requests) for side, server in sides.items()}
    return {"ranks": ranks, "requests": requests, **speeds}


def _group(folder: Path, ranks: int, sides: dict[str, Server]) -> dict[str, Any]:
    plan = re.search(r"vllm-overlay plan for \d+ ranks: (.*)", sides["overlay"].log)
    return {
        "ranks": ranks,
        "shared_gpu": ranks > torch.cuda.device_count(),
        "plan": plan and plan[1],
        "nccl_transports": fleet.nccl_transports(folder, _name(ranks, False, "stock")),
        **{f"{side}_first_token_s": round(_seconds(s, 1, _LONG_PROMPT, 1), 4) for side, s in sides.items()},
        **{f"{side}_step_ms": profile.step_milliseconds(server) for side, server in sides.items()},
    }


def _tokens_a_second(server: Server, requests: int) -> float:
    """Leaves out the first token, and with it the cost of a request."""
    first, whole = (_seconds(server, requests, _SHORT_PROMPT, tokens) for tokens in (2, 2 + _STEPS))
    return round(requests * _STEPS / (whole - first), 1)


def _seconds(server: Server, requests: int, length: int, tokens: int) -> float:
    """The best of a few, as the first may compile a kernel."""
    times, chance = [], random.Random(0)
    for _ in range(_REPEATS + (tokens <= 2)):
        prompts = [chance.choices(range(8, _VOCABULARY), k=length) for _ in range(requests)]
        started = time.perf_counter()
        server.complete(prompts, tokens)
        times.append(time.perf_counter() - started)
    return min(times)
