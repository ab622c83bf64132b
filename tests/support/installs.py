from vllm_overlay.patching.stock import stock_copy

__all__ = ["stock_copy"]
