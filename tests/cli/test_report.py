"""`vllm-overlay report`, and any command's output on a full disk."""

import os
import re
import resource
import subprocess
import sys

import pytest
import yaml

from tests.support.fake_nvml import GIB, FakeNvml, make_machine, uuid_of, with_gpu
from tests.support.logs import (
    ECHOES,
    FRONT,
    NCCL,
    OOM,
    READY,
    by_id,
    judge,
    logged,
    rank,
    start,
    throughput,
    traceback,
)
from tests.support.packaging import CHECKOUT
from vllm_overlay import VLLM_VERSION
from vllm_overlay.cli.main import main
from vllm_overlay.errors import OverlayError
from vllm_overlay.machine.model import GpuProcess
from vllm_overlay.preflight.logs.redaction import Redactor

MACHINE = with_gpu(make_machine(4, islands=[(0, 1), (2, 3)]), 0, processes=(GpuProcess(7, GIB, "trainer"),))
HF_TOKEN = "hf_" + "Qx" * 17
PRIVATE = {
    f"token {HF_TOKEN} refused": HF_TOKEN,
    "key sk-" + "a1" * 12: "a1a1",
    "vllm serve m --api-key opensesame second-one --port 1": "opensesame|second-one",
    "{'api_key': ['listed-secret'], 'x': 1}": "listed-secret",
    '{\\"aws_secret_access_key\\": \\"escaped-secret\\"}': "escaped-secret",
    "docker run -e MY_PASSWORD='two words' image": "two words",
    "--env=HF_TOKEN=nested-secret": "nested-secret",
    "Authorization: Bearer abc.def.ghi": "abc.def",
    "my password is hunter2go, and the key is missing": "hunter2go",
    "GET https://joe:pa55word@files.example.org/m?X-Amz-Signature=f00d": "joe|pa55word|example.org|f00d",
    'File "/home/marigold/venv/x.py", and /data/marigold/models': "marigold",
    "C:\\Users\\Hyacinth\\model": "Hyacinth",
    "primrose@bigbox:~$ ls": "primrose|bigbox",
    "gpunode17:812:900 [1] NCCL WARN on gpunode17": "gpunode17",
    "Dec 26 09:00:00 attic-rig kernel: NVRM": "attic-rig",
    "--master-addr headnode --nnodes 2": "headnode",
    "{'master_addr': 'leader.example.net'}": "leader|example.net",
    "failed to connect to [worker-b]:29500": "worker-b",
    "resolving llm.team-x.svc": "team-x",
    "tcp://192.0.2.17:29500 and eth0:198.51.100.4<0>, ip=203.0.113.9.": r"192\.0|198\.51|203\.0",
    "from [2001:db8::7]:80 and fe80::1c2:3ff:fe44:5566%eth0": "db8|fe44",
    "link 0a:1b:2c:3d:4e:5f of enx0a1b2c3d4e5f": "3d:4e|3d4e",
    "boot 3f2b8c1e-7a55-4c0e-9d11-0123456789ab, GPU-8932f937": "3f2b8c1e|456789ab|8932f937",
    "aws_secret_access_key = spaced-secret": "spaced-secret",
    '{"accessToken": "camel-secret", "api_key" : "loose-secret"}': "camel-secret|loose-secret",
    "WANDB_API_KEY:\t aligned-secret": "aligned-secret",
    "VLLM_API_KEYS=first-key,second-key DB_PWD=semi;colon": "first-key|second-key|semi|colon",
    "api_key=SecretStr('wrapped-secret'), hf_token=b'bytes-secret'": "wrapped-secret|bytes-secret",
    "password='half\"quoted'": "half|quoted",
    "Authorization: token scheme-secret": "scheme-secret",
    "Cookie: session=crumb-one; other=crumb-two": "crumb",
    "AccountKey=azure-secret==;Suffix=x": "azure-secret",
    "https://ivy:obli/qued@git.example.org/m and curl -u fern:curled": "ivy|obli|qued|fern|curled",
    "key AIza" + "b2" * 17: "b2b2",
    "/tmp/torchinductor_bluebell/a /media/foxglove/b /scratch/users/tansy": "bluebell|foxglove|tansy",
    "Failed to resolve 'mirror-a', then store-b.example.com:29500": "mirror-a|store-b",
    "ValueError: {'role': 'user', 'content': 'it\\'s my journal'}, input_value=\"my letter": "journal|letter",
    "the environment's env-only-secret": "env-only-secret",
    "I am thistle on workbench": "thistle|workbench",
}
ENVIRON = {"VLLM_API_KEY": "env-only-secret", "USER": "thistle", "HOSTNAME": "workbench"}


@pytest.fixture
def report(monkeypatch, tmp_path):
    FakeNvml(MACHINE).install(monkeypatch.setattr)
    monkeypatch.setattr("vllm_overlay.preflight.run.find_libcuda", lambda *_: None)
    monkeypatch.setattr(os, "environ", dict(ENVIRON))
    monkeypatch.chdir(tmp_path)

    def run(*words, log=None):
        if log:
            (tmp_path / "log").write_text(log)
        assert main(["report", *(["--log", "log"] if log else []), *words]) == 0
        return (tmp_path / "vllm-overlay-report.md").read_text()

    return run


@pytest.mark.parametrize("line", PRIVATE, ids=range(len(PRIVATE)))
def test_nothing_private_is_left(line):
    assert re.search(PRIVATE[line], line)
    assert not re.search(PRIVATE[line], Redactor(ENVIRON, [line]).text(line))


def test_what_a_bug_needs_is_left():
    text = (
        "max_num_batched_tokens=4096 tokenizer='org/m' --max-num-batched-tokens 8 hf_token=None 595.71.05 "
        "NVRM: Xid (PCI:0000:06:00): 79 09:00:00 c10::Error VLLM::Worker_TP1 nvidia-cublas==13.1.0.3 "
        "tcp://127.0.0.1:80 https://docs.vllm.ai/en/latest/ KeyError: 'qwen' 94.02.42.00.B4 vllm serve "
        "api_key=None,port=1 https://huggingface.co:443/org/m@main PWD=/work vllm/multimodal/media/image.py "
        "(host='huggingface.co', port=443) in huggingface_hub/utils.py"
    )
    assert Redactor({"USER": "vllm", "HOSTNAME": "gpu1"}, [text]).text(text) == text


def test_the_whole_file_is_redacted_and_reads_back(report):
    os.environ["CUDA_VISIBLE_DEVICES"] = f"{uuid_of(2)},{uuid_of(3)}"
    log = start(model_tag="/home/marigold/m", tensor_parallel_size=2)
    log += logged(FRONT, "INFO", "Received request 1: prompt: 'my diary'")
    for at in range(0, len(PRIVATE), 3):
        log += logged(rank(0), "WARNING", " ; ".join(list(PRIVATE)[at : at + 3]))
    log += traceback(rank(1), f"{OOM} on 192.0.2.17", "load_model") + traceback(rank(0), NCCL) + ECHOES
    text = report(log=log)
    assert re.findall("|".join([*PRIVATE.values(), uuid_of(2), "my diary"]), text) == []
    assert "NCCL WARN on HOST" in text
    assert re.search(rf"(?m)^vllm +{VLLM_VERSION}\n(.*\n)*patches +patched$", text)

    again = judge(text)
    assert again.context.machine.links == MACHINE.links
    assert again.context.visible == [2, 3]
    assert f"Plan:        {again.context.plan}" in text
    assert "rank 1" in by_id(again)["log-out-of-memory-loading"].evidence
    said = re.findall(r"(?m)^(?:info|warning|error) \[(.*?)\]", text)
    assert [each.id for each in again.findings if each.id != "facts-unknown"] == said


@pytest.mark.parametrize(
    "log",
    [
        start() + traceback(rank(1), OOM, "load_model") + ECHOES + start() + READY,
        start() + READY + logged(rank(1), "ERROR", OOM),
        start() + traceback(rank(1), OOM, "determine_available_memory", *["forward"] * 200),
        "[ 1.000000] NVRM: Xid (PCI:0000:06:00): 79, GPU has fallen off the bus.\n" + ECHOES,
        "vllm-overlay: error [too-few-gpus] It shows 1.\n  fix: Show it more.\n",
        start() + READY + traceback(rank(1), "KeyError: 1") + throughput(50) * 3 + throughput(0),
        "[ 1.000000] NVRM: Xid (PCI:0000:06:00): 31, pid=7\n[90000.000000] usb 1-1: new device\n",
    ],
    ids=range(7),
)
def test_the_lines_that_are_kept_give_the_logs_verdict(report, log):
    def errors(diagnosis):
        return [
            (each.id, each.severity, each.fix) for each in diagnosis.findings if each.id.startswith("log-")
        ]

    assert errors(judge(report(log=log))) == errors(judge(log)) != []


def test_doctors_own_advice_is_not_taken_for_a_secret(report, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    text = report("--", "org/absent")
    assert "--hf-token" in text
    assert "REDACTED" not in text


def test_a_machine_alone_reads_back(report):
    machine = judge(report("--", "-tp", "4")).context.machine
    assert [gpu.name for gpu in machine.gpus] == [gpu.name for gpu in MACHINE.gpus]
    assert (machine.p2p, machine.driver_version) == (MACHINE.p2p, MACHINE.driver_version)


def test_the_speeds_are_in_it_or_why_not(report, monkeypatch):
    tables = " ranks  all-reduce  speed-up\n     2       6 KiB      3.25"
    monkeypatch.setattr("vllm_overlay.cli.bench.main", lambda argv: print(tables))
    text = report("--bench")
    assert f"## Speed\n\n```text\n{tables}\n```" in text
    assert len(judge(text).context.machine.gpus) == 4

    def fail(argv):
        raise OverlayError("found no GPU\n```")

    monkeypatch.setattr("vllm_overlay.cli.bench.main", fail)
    assert "````text\nNot measured: found no GPU\n```\n````" in report("--bench")


@pytest.mark.gpu
def test_the_speeds_of_a_real_gpu():
    code = """
from vllm_overlay.cli import bench, main
whole = bench.main
bench.main = lambda words: whole([*words, "--ranks", "2", "--sizes", "6KiB"])
main.main(["report", "--bench", "-o", "-"])
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "speed-up" in result.stdout, result.stderr
    assert judge(result.stdout).context.machine.gpus[0].uuid.startswith("GPU-000")


def test_no_other_file_is_overwritten(report, tmp_path, capsys):
    (tmp_path / "notes.md").write_text("mine")
    for name in ("notes.md", ".", "absent/report.md"):
        assert main(["report", "-o", name]) == 2
        assert "Choose another --output" in capsys.readouterr().err
    assert (tmp_path / "notes.md").read_text() == "mine"


def overlay(*words, **options):
    command = [sys.executable, "-m", "vllm_overlay", *map(str, words)]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, env=env, **options)


@pytest.mark.parametrize("words", ["--help", "status --json", "doctor", "fit --help", "report -o -"])
def test_a_full_disk_under_the_output(words):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = overlay(*words.split(), stdout=full)
    assert result.returncode == 2
    assert re.fullmatch(
        r"vllm-overlay.*: cannot write its output: No space left on device\. .*\n", result.stderr
    )


def test_a_report_that_does_not_fit_costs_no_earlier_one(tmp_path):
    (earlier := tmp_path / "report.md").write_text("# vllm-overlay report\nearlier")
    result = overlay(
        "report", "-o", earlier, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))
    )
    assert result.returncode == 2
    assert f"cannot write {earlier}" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["# vllm-overlay report\nearlier"]


def test_each_issue_form_requires_the_report():
    forms = [
        yaml.safe_load(path.read_text()) for path in (CHECKOUT / ".github/ISSUE_TEMPLATE").glob("*.yaml")
    ]
    assert len(forms) == 2
    for form in forms:
        (field,) = (field for field in form["body"] if field.get("id") == "report")
        assert field["validations"]["required"]
        assert "vllm-overlay report" in field["attributes"]["description"]
