"""One rank's end of a group's mailboxes, and the collectives that run over them."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch

from vllm_overlay.comm import device as gpu
from vllm_overlay.comm.control import Control
from vllm_overlay.comm.vote import SetUp
from vllm_overlay.kernels import layout
from vllm_overlay.kernels.launch import Kernel, Module, StreamOrder

Method = Literal["one_shot", "two_shot"]
METHODS: tuple[Method, ...] = get_args(Method)
FORMATS = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}

_WARPS_PER_MULTIPROCESSOR = 16
"""Half of what the kernels' launch bounds guarantee, which leaves room for an overlapped successor."""
_WARPS = 512
"""Each has at most 512 bytes of polls in flight."""


class Mailboxes:
    """`inboxes` are zeroed, hold layout.inbox_bytes each, and may lie in host memory or in the GPUs'.

    All ranks must make the same calls in the same order. What is launched depends on shapes alone.
    """

    def __init__(
        self, set_up: SetUp, device: torch.device, inboxes: Sequence[int], control: Control, qk_norm: bool
    ) -> None:
        self.rank, self.size, self.device = set_up.rank, set_up.size, device
        self.control, self.has_qk_norm = control, qk_norm
        self._order = StreamOrder()
        self._reduce_job, self._norm_job = layout.AllReduce(), layout.QkNorm()
        with set_up.step("load the kernels"):
            shape = (layout.MAX_BLOCKS, self.size, layout.LANES)
            self._counts = torch.zeros(shape, dtype=torch.int32, device=device)
            group = layout.Group(
                tuple(inboxes), control.device_address, self._counts.data_ptr(), self.rank, self.size
            )
            self._kernels: dict[tuple[str, torch.dtype], tuple[Kernel, int]] = {}
            self._load(set_up, "all_reduce", METHODS, self.size, group, self._reduce_job)
            if qk_norm:
                self._load(set_up, "qk_norm", ["qk_norm"], layout.MAX_RANKS, group, self._norm_job)
            smallest = min(set_up.gather(gpu.multiprocessors(device)))
            self._warps = min(smallest * _WARPS_PER_MULTIPROCESSOR, _WARPS)
            torch.cuda.synchronize(device)
        set_up.borrowed.callback(torch.cuda.synchronize, device)

    def all_reduce(self, method: Method, source: torch.Tensor, result: torch.Tensor) -> None:
        """Both tensors must be dense, alike in layout, and aligned to 16 bytes."""
        job = self._reduce_job
        job.input, job.output, job.bytes = source.data_ptr(), result.data_ptr(), source.nbytes
        vectors = _ceiling(source.nbytes, layout.VECTOR_BYTES)
        share = vectors if method == "one_shot" else _ceiling(vectors, self.size)
        self._launch(method, source.dtype, job, source.nbytes, _ceiling(share, layout.PAYLOAD), self.size)

    def qk_norm(
        self,
        qkv: torch.Tensor,
        weights: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        epsilon: float,
    ) -> None:
        """`weights` and `results` are Q's and K's. Every row must be dense and aligned to 16 bytes."""
        job, tokens = self._norm_job, qkv.shape[0]
        job.qkv, job.tokens, job.epsilon = qkv.data_ptr(), tokens, epsilon
        job.stride = qkv.stride(0) * qkv.element_size() // layout.VECTOR_BYTES
        for side, (weight, result) in enumerate(zip(weights, results, strict=True)):
            job.weights[side], job.outputs[side] = weight.data_ptr(), result.data_ptr()
            job.widths[side] = weight.nbytes // layout.VECTOR_BYTES
        self._launch("qk_norm", qkv.dtype, job, tokens, tokens, layout.MAX_RANKS)

    def _launch(
        self,
        name: str,
        dtype: torch.dtype,
        job: layout.AllReduce | layout.QkNorm,
        amount: int,
        blocks: int,
        warps: int,
    ) -> None:
        self.control.check()
        if blocks:
            kernel, number = self._kernels[name, dtype]
            # Ranks compare this plus a message count, so spread the calls far apart.
            job.call = (amount * len(self._kernels) + number) * 0x9E3779B1 & 0xFFFFFFFF
            blocks = min(blocks, self._warps // warps, layout.MAX_BLOCKS)
            kernel.launch(blocks, self._order.follow(gpu.stream_handle(self.device)))

    def _load(
        self,
        set_up: SetUp,
        file: str,
        names: Sequence[str],
        warps: int,
        group: layout.Group,
        job: layout.AllReduce | layout.QkNorm,
    ) -> None:
        module = Module(file, gpu.architecture(self.device))
        set_up.owned.callback(module.close)
        for name in names:
            for dtype, suffix in FORMATS.items():
                kernel = Kernel(module, f"{name}_{suffix}", warps, group, job)
                self._kernels[name, dtype] = kernel, len(self._kernels)


def _ceiling(amount: int, unit: int) -> int:
    return -(-amount // unit)
