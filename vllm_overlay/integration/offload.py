"""What vLLM's weight offloaders call in place of torch's pinned allocator."""

from vllm_overlay.memory.pinning import host_copy

__all__ = ["host_copy"]
