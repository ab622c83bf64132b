"""vllm-overlay apply"""

import argparse

from vllm_overlay.patching import engine
from vllm_overlay.patching.diff import load_patches
from vllm_overlay.patching.installation import Installation


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="vllm-overlay apply",
        description="Put every patch into the installed vLLM, or none. Safe to repeat.",
    ).parse_args(argv)
    installation, patches = Installation.find(), load_patches()
    outcome = "is now patched" if engine.apply(installation, patches) else "was already patched"
    print(f"vLLM {installation.version} in {installation.package} {outcome}.")
    return 0
