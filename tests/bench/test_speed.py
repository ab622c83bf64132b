"""What `bench --serve` makes of a server's tokens and kernels."""

from types import SimpleNamespace

import pytest

from vllm_overlay.bench import profile, speed
from vllm_overlay.bench.server import Refused
from vllm_overlay.bench.speed import Arrival
from vllm_overlay.bench.trial import Case


def decoding(request, times, tokens=1):
    return [Arrival(time, request, tokens) for time in times]


def test_only_the_time_in_which_all_requests_decode_counts():
    waits_for_the_others_prompt = decoding(0, [0, 5, 10, 10.5, 11, 11.5])
    ends_alone = decoding(1, [10.01, 10.51, 11.01, 11.51, 11.52, 11.53])
    assert speed.steady_rate(waits_for_the_others_prompt + ends_alone) == pytest.approx(4)


def test_tokens_that_arrive_together_all_count():
    assert speed.steady_rate(decoding(0, [0, 1, 2], tokens=3)) == 3


def test_requests_that_took_turns_give_no_figure():
    with pytest.raises(Refused, match="never decoded all 2 requests at once"):
        speed.steady_rate(decoding(0, [0, 1, 2]) + decoding(1, [3, 4, 5]))


def test_a_profile_counts_an_overlap_once_and_leaves_out_the_first_steps_wait():
    def step(start, wait=0):
        return [("one_shot_bfloat16", start - wait, start + 2000), ("gemm", start + 500, start + 7000)]

    trace = step(0, wait=10**6) + [launch for number in range(1, 8) for launch in step(number * 8000)]
    kernels = profile.summarize(trace)
    assert profile.step_milliseconds(kernels) == {"collectives": 16, "other_kernels": 40, "idle": 8}
    assert profile.costliest(kernels)[0] == {"kernel": "gemm", "calls": 8, "us": 40_000}
    assert profile.summarize([]) == {}


@pytest.mark.parametrize(("seconds", "prompts"), [(0.0625, 12), (0.25, 4), (1, 3), (3, 2), (30, 2)])
def test_a_quick_prompt_is_timed_more_often(monkeypatch, seconds, prompts):
    sent = []
    monkeypatch.setattr(speed.time, "perf_counter", lambda: len(sent) * seconds)
    server = SimpleNamespace(complete=lambda prompt, _: sent.append(prompt))
    assert speed.first_token_seconds(server, Case("dense", 2, 100, (), ()), 5) == seconds
    assert len(sent) == prompts
