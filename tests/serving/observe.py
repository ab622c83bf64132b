"""What can be seen of a running server: its log-probabilities and its kernels."""

import random
import re
import statistics

from tests.serving.checkpoints import VOCABULARY
from vllm_overlay.bench import profile

CASE_1_FLAGS = (
    *("--enable-expert-parallel", "--max-model-len", "auto", "--max-num-batched-tokens", "4096"),
    *("--enable-prefix-caching", "--enable-chunked-prefill", "--trust-remote-code"),
    *("--reasoning-parser", "minimax_m2", "--tool-call-parser", "minimax_m2", "--enable-auto-tool-choice"),
)
CASE_1_VARIABLES = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "VLLM_MARLIN_USE_ATOMIC_ADD": "1",
    "VLLM_USE_NCCL_SYMM_MEM": "0",
}


def _prompt(length):
    return random.Random(length).choices(range(8, VOCABULARY), k=length)


def score(server, tokens):
    """The log-probability of each token but the first."""
    [choice] = server.complete(tokens, 1, prompt_logprobs=0)
    rows = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
    return [row[str(token)]["logprob"] for token, row in rows]


def log_probability_errors(server, reference, prompts=None):
    """The server decodes, alone and in a batch. The reference scores the same tokens as one prompt."""
    prompts, errors = prompts or [_prompt(length) for length in (5, 1, 17, 130, 700)], []
    for batch in (prompts[:1], prompts[1:]):
        choices = server.complete(batch, 32, logprobs=0, return_token_ids=True, temperature=1, seed=0)
        for prompt, choice in zip(batch, choices, strict=True):
            theirs = score(reference, prompt + choice["token_ids"])[len(prompt) - 1 :]
            errors += [abs(a - b) for a, b in zip(choice["logprobs"]["token_logprobs"], theirs, strict=True)]
    return {
        "tokens": len(errors),
        "mean": round(statistics.mean(errors), 4),
        "largest": round(max(errors), 4),
    }


def chat_tokens(server):
    tool = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
    body = {"messages": [{"role": "user", "content": "w10 w11"}], "max_tokens": 8, "ignore_eos": True}
    reply = server.post("/v1/chat/completions", body | {"tools": [tool]})
    assert reply.status == 200, reply.text
    return reply.json()["usage"]["completion_tokens"]


def collectives_in_a_decode_step(server):
    return _collectives(profile.kernels_in_a_step(server))


def collectives_in_a_prefill(server, tokens):
    return _collectives(profile.kernels_in_a_request(server, tokens, 1))


def _collectives(kernels):
    """Rank 0's calls of each communication kernel, by torch's profiler."""
    return {name.split("(")[0]: calls for name, (calls, _) in kernels.items() if profile.communicates(name)}


def count_runs_in_halves(server):
    """Since the last call."""
    return int(server.post("/collective_rpc", {"method": "count_runs_in_halves"}).json()["results"][0])


def reads_in_halves(server, tokens=1500):
    """Whether a prompt of this length is served with overlap."""
    count_runs_in_halves(server)
    server.complete([8] * tokens, 1)
    return count_runs_in_halves(server) > 0


def plan_lines(server):
    return re.findall(r"vllm-overlay plan for .*", server.log)
