"""What `bench --serve MODEL` refuses at once, and which sides it leaves out."""

import json

import pytest
import torch

from vllm_overlay.bench.own_servers import OwnServers, checked_arguments
from vllm_overlay.bench.trial import Selection
from vllm_overlay.errors import OverlayError

DRAFTS = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(autouse=True)
def model_and_two_gpus(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"text_config": {"vocab_size": 900, "num_hidden_layers": 5}}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (". -tp 2 --promts 5", "takes --promts"),
        ("-tp 2", "need a model"),
        ("./absent -tp 2", "./absent does not exist"),
        (".", "Add -tp 2"),
        (". -tp 4", "need 4 GPUs, and CUDA finds 2"),
        (". -tp 2 --api_key secret", "has --api-key. Leave it out"),
        (". -tp 2 --nnodes 2", "this host only"),
    ],
)
def test_a_command_that_no_side_could_run_is_refused(words, named):
    with pytest.raises(OverlayError, match=named):
        checked_arguments(words.split())


def trials(*flags):
    servers = OwnServers(Selection(), checked_arguments([".", *flags]), (), {})
    return {trial.side.name: trial for [trial] in servers.waves(True)}


def test_the_case_is_read_from_the_flags_and_the_config():
    case = trials("-dp", "2")["overlay"].case
    assert (case.ranks, case.replicas, case.vocabulary, case.layers) == (2, 2, 900, 5)


@pytest.mark.parametrize(("flags", "tried"), [("-tp 2", True), ("-tp 2 -ep", False), ("-pp 2", False)])
def test_stocks_overlap_is_tried_under_tensor_parallelism_alone(flags, tried):
    assert ("dbo" in trials(*flags.split())) == tried


@pytest.mark.parametrize(
    ("flags", "requests"),
    [
        (["--speculative-config", json.dumps(DRAFTS)], ()),
        (["--speculative-config", json.dumps(DRAFTS | {"rejection_sample_method": "synthetic"})], (1, 32)),
        (["--speculative-config", '{"method": "mtp", "num-speculative-tokens": 3}'], ()),
        (["--spec-method", "mtp", "--spec-tokens", "3"], ()),
    ],
)
def test_the_limit_decodes_with_drafts_only_if_their_acceptance_is_fixed(flags, requests):
    limit = trials("-tp", "2", *flags)["limit"]
    assert (limit.requests, limit.case.draft_tokens, bool(limit.left_out)) == (requests, 3, not requests)
