"""A trained model on real text at TP=3, compiled and in CUDA graphs: ours is as near to TP=1 as stock is."""

import statistics

import pytest
import transformers

from tests.serving import observe, server_pool
from tests.support.models import CHAT_MODEL
from tests.support.packaging import CHECKOUT

pytestmark = pytest.mark.gpu
NOISE = 1.2
"""Two orders of summing differ this much at most in their mean error over a thousand tokens."""
WHOLE_STEPS_BY_OUR_KERNELS = {"VLLM_OVERLAY_OVERLAP": "off", "VLLM_OVERLAY_ALLREDUCE": "host"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    flags = ("--max-model-len", "2048")
    members = {
        "tp1": server_pool.Member(CHAT_MODEL, 1, True, (*flags, "--enforce-eager")),
        "stock": server_pool.Member(CHAT_MODEL, 3, True, flags),
        "ours": server_pool.Member(CHAT_MODEL, 3, False, flags, WHOLE_STEPS_BY_OUR_KERNELS),
        "overlap": server_pool.Member(CHAT_MODEL, 3, False, flags),
    }
    with server_pool.start(members, tmp_path_factory.mktemp("trained")) as started:
        for server in started.values():
            server.wait_until_ready()
        yield started


@pytest.fixture(scope="module")
def texts():
    """Prose and code, as tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    names = ("README.md", "csrc/mailbox.cuh")
    return [tokenizer.encode((CHECKOUT / name).read_text(encoding="utf-8"))[:1200] for name in names]


def test_reading_a_text(servers, texts):
    scores = {
        name: [x for text in texts for x in observe.score(each, text)] for name, each in servers.items()
    }
    ours, overlap, stock = (
        statistics.mean(abs(a - b) for a, b in zip(scores[side], scores["tp1"], strict=True))
        for side in ("ours", "overlap", "stock")
    )
    print(f"{len(scores['tp1'])} tokens, off by: ours {ours:.4f}, overlap {overlap:.4f}, stock {stock:.4f}")
    assert statistics.mean(scores["tp1"]) > -5, "A model that guesses gives -10.8."
    assert max(ours, overlap) <= NOISE * stock < 0.1
    assert "vllm-overlay overlap: on from 256 tokens" in servers["overlap"].log
    assert observe.reads_in_halves(servers["overlap"])


def test_decoding(servers, texts):
    prompts = [text[start : start + 60] for text in texts for start in range(0, 960, 60)]
    ours, stock = (
        observe.log_probability_errors(servers[side], servers["tp1"], prompts) for side in ("ours", "stock")
    )
    print(f"ours {ours}, stock {stock}")
    assert ours["mean"] <= NOISE * stock["mean"] < 0.1
    calls = observe.collectives_in_a_decode_step(servers["ours"])
    assert sum(calls.values()) > 60 and not [name for name in calls if "nccl" in name]
