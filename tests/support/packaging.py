"""Environments of their own, apart from the one that runs the tests."""

import functools
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def run(*command, env=None, **options):
    """Returns the standard output of a command that must succeed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, env=os.environ | (env or {}), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


@functools.cache
def uv():
    return run(sys.executable, "-c", "import make_venv; print(make_venv.find_uv())", cwd=CHECKOUT / "scripts")


def add_cpu_backend(python, env=None):
    run(python, CHECKOUT / "scripts/cpu_backend.py", env=env)
