"""A start that cannot work, by every way into the image. These containers have no GPU."""

import json

import pytest

from tests.chart.rendering import as_started, pod_spec, termination_message

pytestmark = pytest.mark.image


@pytest.mark.parametrize(
    ("entrypoint", "arguments"),
    [
        (None, ["vllm", "serve", "a/b"]),
        (None, ["a/b"]),
        (None, ["--model", "a/b"]),
        (["vllm", "serve"], ["a/b"]),
        (None, ["vllm-overlay", "doctor"]),
    ],
    ids=["vllm-serve", "model", "model-flag", "replaced-entrypoint", "doctor"],
)
def test_a_failure_is_said_once_and_is_the_exit_status(image, entrypoint, arguments):
    status, log = image.run(*arguments, entrypoint=entrypoint, env={"HF_HUB_OFFLINE": "1"})
    assert status == 1
    assert log.count("[no-gpu]") == 1
    assert "--gpus all" in log
    assert "Traceback" not in log


def test_kubectl_describe_would_show_the_whole_finding(image, new_volume):
    spec = pod_spec(model="/home/vllm/model", tensorParallelSize=2, env={"VLLM_TARGET_DEVICE": "cpu"})
    arguments, variables = as_started(spec)
    (wanted,) = spec["containers"]
    volumes = {mount["mountPath"]: new_volume() for mount in wanted["volumeMounts"]}
    (volumes["/home/vllm"] / "model").mkdir()
    (volumes["/home/vllm"] / "model/config.json").write_text(json.dumps({"num_attention_heads": 9}))

    status, log = image.run(*arguments, user=2000, read_only=True, volumes=volumes, env=variables)
    assert status == 1
    assert wanted["terminationMessagePolicy"] == "FallbackToLogsOnError"
    message = termination_message(log)
    assert "error [model-does-not-split]" in message
    assert "--pipeline-parallel-size 2" in message
    assert "VLLM_OVERLAY_PREFLIGHT_SKIP=model-does-not-split" in message
