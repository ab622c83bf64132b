"""The package as users get it: installed outside the checkout, with nothing but what it carries."""

import subprocess
import sys

import pytest

from tests.support.models import CHAT_MODEL
from tests.support.packaging import CHECKOUT, add_cpu_backend, run, uv
from tests.support.server import serve
from vllm_overlay import VLLM_VERSION

pytestmark = pytest.mark.image


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """uv links vLLM's 9 GB in, where pip would copy them."""
    folder = tmp_path_factory.mktemp("venv")
    run(uv(), "venv", "--python", sys.executable, folder)
    run(uv(), "pip", "install", "--python", folder / "bin/python", "pip", f"vllm=={VLLM_VERSION}")
    add_cpu_backend(folder / "bin/python")
    yield folder
    run("rm", "-rf", folder)


def wheel(folder):
    """Built by way of the source archive, so that both are tried."""
    run(uv(), "build", "--out-dir", folder, CHECKOUT)
    (built,) = folder.glob("*-py3-none-any.whl")
    return built


def git_url(_folder):
    return f"git+{CHECKOUT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=CHECKOUT)}"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_applies_compiles_and_serves(venv, source, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    overlay, pip = venv / "bin/vllm-overlay", venv / "bin/pip"
    # As in the image: vLLM is there already, and must bring all that we depend on.
    run(pip, "install", "--no-deps", source(tmp_path))
    request.addfinalizer(lambda: run(pip, "uninstall", "--yes", "vllm-overlay"))
    request.addfinalizer(lambda: run(overlay, "revert"))
    verdict = subprocess.run([pip, "check"], stdout=subprocess.PIPE, text=True).stdout
    assert verdict and "vllm-overlay" not in verdict

    (package,) = venv.glob("lib/python*/site-packages/vllm_overlay")
    for carried in ("patches", "csrc"):
        assert contents(package / carried) == contents(CHECKOUT / carried) != {}
    assert "is now patched" in run(overlay, "apply")
    run(overlay, "compile", "--into", "kernels")
    assert list(tmp_path.glob("kernels/**/*.cubin"))

    with serve(CHAT_MODEL, command=(venv / "bin/vllm", "serve")) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post(
            "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 16}
        )
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]
