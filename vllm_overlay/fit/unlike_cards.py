"""What stops a server because of the cards that its ranks take, whatever their memory."""

from collections.abc import Sequence

from vllm_overlay.fit.report import Refusal
from vllm_overlay.machine.model import Gpu
from vllm_overlay.preflight.wording import gpu_list

OLDEST = (7, 5)
"""The oldest compute capability that CUDA 13, and so vLLM's wheel, has kernels for."""
_NEEDS = {"FLASH_ATTN": (8, 0), "Cutlass": (8, 9), "Machete": (9, 0), "DeepGemm": (9, 0)}


def capability(gpu: Gpu) -> tuple[int, int]:
    """A card of which only the size is known is taken for a Hopper."""
    return gpu.compute_capability or (9, 0)


def too_old(gpus: Sequence[Gpu]) -> Refusal | None:
    oldest = min(gpus, key=capability)
    if capability(oldest) >= OLDEST:
        return None
    return Refusal(
        f"GPU {oldest.index} has compute capability {_dotted(oldest)}, and this vLLM needs 7.5 or more.",
        "Use a card from the RTX 20 series or later.",
    )


def misled_by_the_first(gpus: Sequence[Gpu], kernels: Sequence[str]) -> Refusal | None:
    """Refuses kernels that an older GPU cannot run. vLLM chooses every rank's by the first GPU."""
    oldest = min(gpus, key=capability)
    for kernel in kernels:
        if any(word in kernel and capability(oldest) < least for word, least in _NEEDS.items()):
            return Refusal(
                f"vLLM chooses {kernel} for every rank by GPU {gpus[0].index}, "
                f"and GPU {oldest.index}, of compute capability {_dotted(oldest)}, cannot run it.",
                f"Put the oldest card first: {gpu_list(sorted(gpus, key=capability))}",
            )
    return None


def _dotted(gpu: Gpu) -> str:
    return ".".join(map(str, capability(gpu)))
