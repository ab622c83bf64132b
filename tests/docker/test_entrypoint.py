"""The entrypoint's handling of arguments, in front of programs that only report how they were called."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.packaging import CHECKOUT

DOCKER = CHECKOUT / "docker"
REPORT = f"""#!{sys.executable} -S
import json, os, sys
print(json.dumps([os.getpid(), os.path.basename(sys.argv[0]), *sys.argv[1:]]))
sys.exit(7)
"""
TEXTS = ["--speculative-config", '{"a": "b c", "d": "it\'s"}', "", "*", "$(id) `id` $HOME", "two\nlines\\"]


@pytest.fixture
def start(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("vllm", "vllm-overlay", "tool", "model.gguf"):
        (programs / name).write_text(REPORT)
        (programs / name).chmod(0o755)
    (tmp_path / "env").mkdir()
    folders = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "FLASHINFER_WORKSPACE_BASE"), str(tmp_path))

    def run(*arguments, entrypoint=DOCKER / "entrypoint"):
        """Returns the command that the entrypoint's own process became."""
        variables = folders | {"PATH": f"{DOCKER}/bin:{programs}:{os.defpath}"}
        command = [entrypoint, *arguments]
        with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as process:
            pid, *became = json.load(process.stdout)
        assert (pid, process.returncode) == (process.pid, 7)
        return became

    return run


@pytest.mark.parametrize("words", [["vllm", "serve", "a/b"], ["vllm", "bench"], ["vllm-overlay"], ["tool"]])
def test_a_program_is_run(start, words):
    assert start(*words, *TEXTS) == [*words, *TEXTS]


def test_a_shell_is_run(start):
    assert start("bash", "-c", 'exec tool "$@"', "bash", *TEXTS) == ["tool", *TEXTS]


@pytest.mark.parametrize(
    "words", [["a/b"], ["gpt2"], ["--model", "a/b"], ["--model=a/b"], ["./bin"], ["env"], ["bin/model.gguf"]]
)
def test_anything_else_is_for_vllm_serve(start, words):
    assert start(*words, *TEXTS) == ["vllm", "serve", *words, *TEXTS]


def test_no_arguments_serve_vllms_default_model(start):
    assert start() == ["vllm", "serve"]


def test_vllm_in_place_of_the_entrypoint(start):
    assert start("serve", "a/b", *TEXTS, entrypoint="vllm") == ["vllm", "serve", "a/b", *TEXTS]
