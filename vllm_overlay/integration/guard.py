"""Keeps a half-patched vLLM from running.

Patches from earlier versions of the overlay call these functions too, so their names never change.
"""

from vllm_overlay.errors import OverlayError
from vllm_overlay.patching import engine, locks
from vllm_overlay.patching.diff import load_patches
from vllm_overlay.patching.installation import Installation


def require_whole() -> None:
    """Runs as vLLM is imported. SystemExit gets past the many places that catch a failed import."""
    try:
        status = engine.status(Installation.find(), load_patches())
        if status.state != "patched":
            raise OverlayError(status.message)
    except OverlayError as error:
        raise SystemExit(f"vllm-overlay: refusing to run a half-patched vLLM. {error}") from None


def keep_whole() -> None:
    """Runs as a server starts. From here on, apply and revert refuse to change its files."""
    locks.mark_serving(Installation.find())
    require_whole()
