"""What `make build-image` and `make push-image` ask of each engine. The engines here only take notes."""

import shutil
import subprocess

import pytest

from tests.support.packaging import CHECKOUT
from vllm_overlay import VLLM_VERSION, __version__

BOTH = "PLATFORM=linux/amd64, linux/arm64"
REMOTE = "registry.example.com:5000/team/overlay"


@pytest.fixture
def make(tmp_path):
    """`engines` maps each installed engine to the exit status of its `info`."""
    for program in ("make", "bash", "sed", "dirname", "git"):
        (tmp_path / program).symlink_to(shutil.which(program))

    def run(engines, *arguments, build_status=0):
        calls = tmp_path / "calls"
        calls.touch()
        for engine, status in engines.items():
            (tmp_path / engine).write_text(
                f'#!/bin/sh\n[ "$1" = info ] && exit {status}\n'
                f'echo {engine} "$@" >>"{calls}"\nexit {build_status}\n'
            )
            (tmp_path / engine).chmod(0o755)
        done = subprocess.run(
            ["make", *arguments], cwd=CHECKOUT, env={"PATH": str(tmp_path)}, capture_output=True, text=True
        )
        return done, calls.read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("engines", "chosen"),
    [
        ({"docker": 0, "buildah": 0}, "docker"),
        ({"docker": 1, "podman": 0}, "podman"),
        ({"buildah": 0}, "buildah"),
    ],
)
def test_the_first_engine_that_works_builds_on_the_official_image(make, engines, chosen):
    done, (call,) = make(engines, "build-image")
    assert done.returncode == 0
    assert call.startswith(f"{chosen} build ")
    assert f" BASE_IMAGE=docker.io/vllm/vllm-openai:v{VLLM_VERSION} " in call
    assert call.endswith(f"--tag vllm-overlay:{__version__} .")


def test_overrides(make):
    _, (call,) = make({"docker": 0}, "build-image", "BASE_IMAGE=b:2", "IMAGE=i:3", "PLATFORM=linux/arm64")
    assert " BASE_IMAGE=b:2 " in call
    assert call.endswith("--platform linux/arm64 --tag i:3 .")


@pytest.mark.parametrize(
    ("engine", "platforms", "ending"),
    [
        ("docker", "PLATFORM=", "docker push {0}"),
        ("podman", "PLATFORM=", "podman push {0}"),
        ("docker", BOTH, "--platform linux/amd64,linux/arm64 --tag {0} --push ."),
        ("buildah", BOTH, "buildah manifest push --all {0} docker://{0}"),
    ],
)
def test_push_publishes_the_tag_that_the_chart_looks_for(make, engine, platforms, ending):
    _, calls = make({engine: 0}, "push-image", f"IMAGE={REMOTE}", platforms)
    assert calls[-1].endswith(ending.format(f"{REMOTE}:{__version__}"))


def test_a_failed_build_is_not_pushed(make):
    done, calls = make({"docker": 0}, "push-image", f"IMAGE={REMOTE}", build_status=1)
    assert done.returncode != 0
    assert [call.split()[1] for call in calls] == ["build"]


@pytest.mark.parametrize(
    ("engines", "target", "advice"),
    [({"docker": 1}, "build-image", "Install or start one"), ({"docker": 0}, "push-image", "IMAGE=registry")],
)
def test_what_is_missing_is_named(make, engines, target, advice):
    done, calls = make(engines, target)
    assert done.returncode != 0
    assert advice in done.stderr
    assert calls == []


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("docker/Dockerfile", f"vllm-openai:v{VLLM_VERSION}\n"),
        ("docker/compose.yaml", f"vllm-overlay:{__version__}}}"),
        ("charts/production-stack.yaml", f"tag: {__version__}\n"),
    ],
)
def test_files_that_repeat_a_version_have_the_current_one(file, text):
    assert text in (CHECKOUT / file).read_text()
