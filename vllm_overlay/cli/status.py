"""vllm-overlay status"""

import argparse
import json

from vllm_overlay import __version__
from vllm_overlay.patching import engine
from vllm_overlay.patching.diff import load_patches
from vllm_overlay.patching.installation import Installation


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-overlay status",
        description="Say which patches are in the installed vLLM. Exits 0 only when all of them are.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    installation, patches = Installation.find(), load_patches()
    status = engine.status(installation, patches)
    if arguments.json:
        report = {
            "state": status.state,
            "message": status.message,
            "overlay_version": __version__,
            "vllm_version": installation.version,
            "vllm_path": str(installation.package),
            "patches": [
                {"name": patch.name, "applied": status.applied[patch.name], "files": list(patch.files)}
                for patch in patches
            ],
        }
        print(json.dumps(report, indent=2))
    else:
        print(f"vLLM {installation.version} in {installation.package}: {status.state}")
        for name, applied in status.applied.items():
            print(f"  {'in' if applied else 'out':<5}{name}")
        print(status.message)
    return 0 if status.state == "patched" else 1
