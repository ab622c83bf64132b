"""Whether vLLM will find a GPU. It asks NVML, so this does too."""

import os

import pynvml


def why_no_gpu() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    try:
        pynvml.nvmlInit()
        try:
            return None if pynvml.nvmlDeviceGetCount() else "the NVIDIA driver lists none"
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return f"the NVIDIA driver does not answer: {error}"
