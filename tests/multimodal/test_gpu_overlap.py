"""Faulty images in steps that run in halves, on a GPU server. Both ranks may share one GPU."""

import openai
import pytest

from tests.multimodal.minicpmv import FAULTS, HEALTHY, image
from tests.multimodal.test_server import ask_at_once
from tests.serving import observe, server_pool

pytestmark = pytest.mark.gpu
FLAGS = (
    *("--trust-remote-code", "--served-model-name", "minicpm", "--dtype", "float16"),
    *("--limit-mm-per-prompt", '{"image": 12, "video": 0}', "--mm-encoder-attn-backend", "TORCH_SDPA"),
)


def test_a_faulty_image_fails_alone_in_a_step_in_halves(tiny_minicpmv, tmp_path):
    heights = [height for fault in FAULTS for height in (HEALTHY, fault)]
    # Twelve images are about 300 tokens, and the answer depends on them.
    requests = [
        ([image(number, height), *(image(100 * number + seed) for seed in range(20, 31))], False)
        for number, height in enumerate(heights)
    ]
    member = server_pool.Member(tiny_minicpmv, 2, False, FLAGS, {"VLLM_OVERLAY_ALLREDUCE": "host"})
    with server_pool.start({"ours": member}, tmp_path) as servers:
        (server := servers["ours"]).wait_until_ready()
        for request, height, answer in zip(requests, heights, ask_at_once(server, requests), strict=True):
            assert server.post("/reset_encoder_cache", {}).status == 200
            observe.count_runs_in_halves(server)
            [alone] = ask_at_once(server, [request])
            assert observe.count_runs_in_halves(server) > 0
            if height == HEALTHY:
                assert answer[0][1] == pytest.approx(alone[0][1], abs=0.02)
            else:
                for error in (answer, alone):
                    assert isinstance(error, openai.BadRequestError) and FAULTS[height] in error.message
