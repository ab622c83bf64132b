"""Other people's logs and benchmarks, beside our estimates. `python -m tests.fit.published` prints them.

The configs are rebuilt from the models' published shapes. A flag that a log cuts off is taken from the
recipe that it names.
"""

import json
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.fit import configs
from vllm_overlay.fit import budget
from vllm_overlay.fit.child import in_child
from vllm_overlay.fit.layouts import scoring, speed
from vllm_overlay.fit.sizing import absent_gpu
from vllm_overlay.fit.target import read_target
from vllm_overlay.utils.sizes import GIB

VLLM = "https://github.com/vllm-project/vllm/issues"
CLUB = "https://github.com/noonghunna/club-3090"
BOOK = "https://github.com/zuramai/llm-in-production/blob/04970996ef4c186617a6a4d691701dbcc9105886/ch17"
REDDIT = (
    "https://rl.huuu.biz/r/LocalLLaMA/comments/1kkvqti/qwen3_throughput_benchmarks_on_2x_3090_almost/mry12kr/"
)
MUSHFIQ = "https://mushfiqrahman.dev/?p=1668"


def _in(config, quantisation, **more):
    return config | {"quantization_config": quantisation} | more


MODELS = {
    "Qwen3-8B": configs.QWEN3_8B,
    "Qwen3-8B FP8": _in(configs.QWEN3_8B, configs.FP8_CHANNELS),
    "Qwen3-8B AWQ": _in(configs.QWEN3_8B, configs.AWQ, dtype="float16"),
    "Qwen3-14B": configs.QWEN3_14B,
    "Qwen3-14B AWQ": _in(configs.QWEN3_14B, configs.AWQ, dtype="float16"),
    "Qwen3-32B FP8": _in(configs.QWEN3_32B, configs.FP8),
    "Qwen3-32B AWQ": _in(configs.QWEN3_32B, configs.AWQ, dtype="float16"),
    "Llama-3.1-8B": configs.LLAMA_8B,
    "Mistral-7B": configs.MISTRAL_7B | {"vocab_size": 32768, "sliding_window": None},
    "R1-Distill-Qwen-14B": configs.QWEN2_14B,
    "Qwen3.6/3.8-27B FP8": configs.qwen3_5(fp8=True),
    "Qwen3.6-35B-A3B int4": _in(configs.QWEN3_5_MOE, configs.INT4),
    "Gemma-4-31B int4": _in(configs.gemma4(), configs.INT4),
}


class Log(NamedTuple):
    model: str
    gpus: str
    flags: str
    weights: float | None
    cache: float | None
    """Both in GiB on one GPU."""
    source: str


class Run(NamedTuple):
    model: str
    gpus: str
    flags: str
    prompt: int
    answer: int
    requests: int | None
    """At once. None for as many as the cache holds."""
    tokens_a_second: float
    source: str


_SHARE = "--gpu-memory-utilization"
_DUAL = f"-tp 2 {_SHARE} 0.92 --kv-cache-dtype fp8 --max-num-seqs 2 --max-num-batched-tokens 8192"
_DRAFTS = f"""{_DUAL} --speculative-config '{{"method":"mtp","num_speculative_tokens":3}}'"""
_BOOKS_LOGS = f"{BOOK}/01_main-chapter-code/results/logs"
_HYBRID = "Qwen3.6/3.8-27B FP8"
# fmt: off
LOGS = (
    Log("Qwen3-8B", "RTX 3090", f"{_SHARE} 0.8", 15.27, 1.77, f"{_BOOKS_LOGS}/vllm-bf16.log"),
    Log("Qwen3-8B FP8", "RTX 3090", f"{_SHARE} 0.8", 8.80, 8.23, f"{_BOOKS_LOGS}/vllm-fp8.log"),
    Log("Qwen3-8B AWQ", "RTX 3090", f"{_SHARE} 0.8", 5.71, 12.17, f"{BOOK}/README.md"),
    # That release ran a whole prompt in one step.
    Log("Llama-3.1-8B", "RTX 3090", f"{_SHARE} 0.9 --max-num-batched-tokens 20000", 14.99, 3.81,
        f"{VLLM}/10517"),
    Log("R1-Distill-Qwen-14B", "2x RTX 4090", f"-tp 2 {_SHARE} 0.98", 13.95, 8.69, f"{VLLM}/13061"),
    Log(_HYBRID, "2x RTX 3090", _DUAL, None, 4.99,
        "https://github.com/mitchross/talos-argocd-proxmox/pull/1995"),
    Log(_HYBRID, "2x RTX 3090", _DRAFTS, None, 5.33, f"{CLUB}/pull/594"),
    Log(_HYBRID, "2x RTX 3090", _DRAFTS, None, 4.76, f"{CLUB}/pull/1139"),
    Log(_HYBRID, "2x RTX 5090", _DRAFTS, None, 12.26, f"{CLUB}/issues/1087"),
    Log(_HYBRID, "2x RTX 5090", _DRAFTS, 14.28, None, "https://github.com/vllm-project/recipes/pull/810"),
)

_TABLE = f"{CLUB}/blob/4a29ab57d42a1d587de1042fa5dfd9535f94a063/BENCHMARKS.md"
_NARROW, _FULL = "RTX 3090, RTX 3090@x4", f"{_SHARE} 0.85"
RUNS = (
    Run("Qwen3-8B", "RTX 3090", "", 64, 256, 1, 48.2, f"{BOOK}/README.md"),
    Run("Qwen3-8B FP8", "RTX 3090", "", 64, 256, 1, 87.0, f"{BOOK}/README.md"),
    Run("Qwen3-8B AWQ", "RTX 3090", "", 64, 256, 1, 126.6, f"{BOOK}/README.md"),
    Run("Llama-3.1-8B", "A100 40GB", "", 1024, 128, 1, 75,
        "https://johnmusgrave.com/p/vllm-throughput-latency-sweep-on"),
    Run("Qwen3.6-35B-A3B int4", "2x RTX 3090", "-tp 2", 64, 1000, 1, 182.3, _TABLE),
    Run("Qwen3.6-35B-A3B int4", "2x RTX 5090@x8", "-tp 2", 64, 1000, 1, 252.0, _TABLE),
    Run("Gemma-4-31B int4", "2x RTX 3090", "-tp 2", 64, 1000, 1, 61, _TABLE),
    Run("Gemma-4-31B int4", "2x RTX 3090, 2x RTX 3090@x8", "-tp 4", 64, 1000, 1, 76.9,
        "https://ollama.linkworksinc.com/posts/vllm-tp4-3090-benchmark"),
    Run("Qwen3-8B", "RTX 3090", "", 64, 256, 32, 1298.8, f"{BOOK}/README.md"),
    Run("Qwen3-8B AWQ", "RTX 3090", "", 64, 256, 32, 2411.6, f"{BOOK}/README.md"),
    Run("Mistral-7B", "RTX 4090", "", 256, 128, 4, 210, MUSHFIQ),
    Run("Mistral-7B", "RTX 4090", "", 256, 128, 48, 1190, MUSHFIQ),
    Run("Qwen3-8B", _NARROW, f"-dp 2 {_FULL}", 4096, 1024, None, 387, REDDIT),
    Run("Qwen3-14B AWQ", _NARROW, f"-dp 2 {_FULL}", 4096, 1024, None, 382, REDDIT),
    Run("Qwen3-14B", _NARROW, f"-tp 2 {_FULL}", 4096, 1024, None, 214, REDDIT),
    Run("Qwen3-32B FP8", _NARROW, f"-tp 2 {_FULL}", 4096, 1024, None, 95, REDDIT),
    Run("Qwen3-32B AWQ", _NARROW, f"-tp 2 {_FULL}", 4096, 1024, None, 124, REDDIT),
)
# fmt: on


def estimates():
    """For each log, the weights, cache and budget in GiB. For each run, its tokens a second."""
    cases = (*LOGS, *RUNS)
    cards = {case: read_target(["model"], names=case.gpus).gpus[0] for case in cases}
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        absent_gpu.enter(cards[cases[0]], {}, Path(scratch), here=False)
        import vllm_overlay.fit.sizing.model  # noqa: F401 - once, and not in each child.

        for card in set(cards.values()):
            alike = [case for case in cases if cards[case] == card]
            found |= in_child(lambda alike=alike: _estimates(alike, Path(scratch)), 600)
    return [found[case] for case in LOGS], [found[case] for case in RUNS]


def _estimates(cases, scratch):
    from vllm_overlay.fit.sizing.model import ModelSizer

    built, found = {}, {}
    for case in cases:
        folder = scratch / str(list(MODELS).index(case.model))
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(MODELS[case.model]))
        # Those releases sized the cache from a profile.
        words = (str(folder), *shlex.split(case.flags), "--no-enable-extensible-kv-cache")
        target = read_target(words, names=case.gpus)
        absent_gpu.describe(target.gpus[0])
        if words not in built:
            built[words] = ModelSizer.read(list(words), scratch).size({})
        found[case] = (_memory if isinstance(case, Log) else _speed)(case, built[words], target)
    return found


def _memory(_, sizes, target):
    hardware = target.hardware()
    gpu, share = budget.fit(sizes, hardware).gpus[0], budget.cuda_total(hardware.cards[0]) * sizes.utilization
    return gpu.weight_bytes / GIB, (share - gpu.fixed_bytes) / GIB, share / GIB


def _speed(run, sizes, target):
    wiring = speed.Wiring.of(target.context.machine, target.positions, sizes, lambda _: ())
    workload = speed.Workload(run.prompt, run.answer)
    if run.requests == 1:
        return speed.alone(sizes, wiring, workload)
    held = scoring.requests_at_once(sizes, budget.fit(sizes, target.hardware()), workload.context)
    return speed.together(sizes, wiring, workload, run.requests or held)


def tables(memory, speeds):
    logs, runs = [], []
    for log, (weights, cache, share) in zip(LOGS, memory, strict=True):
        cells = [f"[{log.model}]({log.source})", log.gpus]
        cells += [f"{log.weights:.2f}", f"{weights / log.weights - 1:+.1%}"] if log.weights else ["", ""]
        cells += [f"{log.cache:.2f}", f"{(cache - log.cache) / share:+.1%}"] if log.cache else ["", ""]
        logs.append(f"| {' | '.join(cells)} |")
    for run, estimate in zip(RUNS, speeds, strict=True):
        cells = [
            f"[{run.model}]({run.source})",
            f"{run.gpus} {run.flags[:5]}".strip(),
            run.requests or "full",
        ]
        cells += [f"{run.tokens_a_second:,.0f}", f"{estimate / run.tokens_a_second - 1:+.0%}"]
        runs.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(logs), "\n".join(runs)


if __name__ == "__main__":
    print(*tables(*estimates()), sep="\n\n")
