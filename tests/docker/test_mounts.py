"""Where the entrypoint sends models when the home moves, with real mounts on a read-only root."""

import os
import shutil
import subprocess

import pytest

from tests.support.packaging import CHECKOUT

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("bwrap"), reason="needs root and bubblewrap"
)

# huggingface_hub's documented default.
SHOW = 'echo "${HF_HUB_CACHE:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/hub}"'
HUB = ".cache/huggingface/hub"


def start(*mounts, prepare="true", **variables):
    """Returns the folder of the models, and the warnings."""
    system = [each for name in ("/usr", "/bin", "/lib", "/lib64") for each in ("--ro-bind-try", name, name)]
    sandbox = ["bwrap", *system, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", "/root"]
    sandbox += ["--dir", "/home/vllm", "--ro-bind", CHECKOUT / "docker", "/docker", *mounts]
    sandbox += ["--remount-ro", "/", "--cap-add", "ALL"]
    done = subprocess.run(
        [*sandbox, "sh", "-c", f'{prepare} && exec /docker/entrypoint sh -c "$0"', SHOW],
        env={"PATH": os.defpath, "HOME": "/root", **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


@pytest.mark.parametrize("more", [[], ["--tmpfs", "/home/vllm"]])
def test_a_mount_of_the_hub_folder_alone_is_used(more):
    assert start("--tmpfs", f"/root/{HUB}", *more) == (f"/root/{HUB}", "")


def test_a_read_only_hub_folder_is_still_read(tmp_path):
    models, _ = start("--ro-bind", tmp_path, f"/root/{HUB}")
    assert models == f"/root/{HUB}"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("HF_HOME", "/tmp/hub"), ("HF_HUB_CACHE", "/tmp"), ("XDG_CACHE_HOME", "/tmp/huggingface/hub")],
)
def test_the_users_own_variables_win(name, expected):
    models, _ = start("--tmpfs", f"/root/{HUB}", **{name: "/tmp"})
    assert models == expected


def test_a_noexec_volume_keeps_the_models_and_is_called_noexec():
    models, warnings = start(prepare="mount -t tmpfs -o noexec volume /home/vllm")
    assert models == f"/home/vllm/{HUB}"
    assert "noexec" in warnings
    assert "chown" not in warnings


def test_models_in_a_read_only_volume_are_found(tmp_path):
    models, _ = start("--ro-bind", tmp_path, "/home/vllm")
    assert models == f"/tmp/home-0/{HUB}"
    (tmp_path / HUB).mkdir(parents=True)
    models, warnings = start("--ro-bind", tmp_path, "/home/vllm")
    assert models == f"/home/vllm/{HUB}"
    assert "cannot write" in warnings
