"""vllm-overlay revert"""

import argparse

from vllm_overlay.patching import engine
from vllm_overlay.patching.diff import load_patches
from vllm_overlay.patching.installation import Installation


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="vllm-overlay revert",
        description="Take the patches out of the installed vLLM, byte for byte. Safe to repeat.",
    ).parse_args(argv)
    installation = Installation.find()
    outcome = "is stock again" if engine.revert(installation, load_patches()) else "was already stock"
    print(f"vLLM {installation.version} in {installation.package} {outcome}.")
    return 0
