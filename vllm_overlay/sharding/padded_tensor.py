"""A checkpoint's tensor with padding along one axis, that takes no memory of its own.

vLLM's loaders cut a rank's shard from each tensor and copy it to the GPU. Padding beforehand would have
every rank read and copy the whole checkpoint. So their cuts only note what is left, and the copy goes
straight from the file. Any other operation is given the padded numbers in full.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

from vllm_overlay.sharding.recipe import Run
from vllm_overlay.utils.sizes import cdiv


def pad(source: Tensor, dim: int, size: int, runs: tuple[Run, ...], fill: float = 0) -> Tensor:
    """`source` with `size` places along `dim`. The runs come in the order of their targets."""
    if len(runs) == 1 and runs[0].length == size:
        return source.narrow(dim, runs[0].source, size)
    return PaddedTensor(source, dim, size, runs, fill)


class PaddedTensor(Tensor):
    """The cuts and the copy are methods: torch's dispatcher would add up over a MoE's many tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _only_row: Tensor | None = None
    """vLLM takes each expert's tensor through unsqueeze(0) and unbind()."""

    @staticmethod
    def __new__(cls, source: Tensor, dim: int, size: int, runs: tuple[Run, ...], fill: float) -> Any:
        shape = [*source.shape]
        shape[dim] = size
        return Tensor._make_wrapper_subclass(cls, shape, dtype=source.dtype, device=source.device)

    def __init__(self, source: Tensor, dim: int, size: int, runs: tuple[Run, ...], fill: float) -> None:
        self._source, self._dim, self._size, self._runs, self._fill = source, dim, size, runs, fill

    def narrow(self, dim: Any, start: Any, length: Any) -> Tensor:
        if dim % self.dim() != self._dim:
            return self._over(self._source.narrow(dim, start, length), self._dim)
        if not 0 <= start <= start + length <= self._size:
            return self._in_full().narrow(dim, start, length)
        return pad(self._source, self._dim, length, _within(self._runs, start, length), self._fill)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        size = self.shape[dim]
        each = cdiv(size, chunks)
        return tuple(self.narrow(dim, start, min(each, size - start)) for start in range(0, size, each))

    def unbind(self, dim: Any = 0) -> tuple[Tensor, ...]:
        if dim == 0 and self._only_row is not None:
            return (self._only_row,)
        dim %= self.dim()
        if dim == self._dim:
            return self._in_full().unbind(dim)
        return tuple(self._over(part, self._dim - (dim < self._dim)) for part in self._source.unbind(dim))

    def unsqueeze(self, dim: int) -> Tensor:
        wider = self._over(self._source.unsqueeze(dim), self._dim + (dim % (self.dim() + 1) <= self._dim))
        wider._only_row = self if dim == 0 else None
        return wider

    def overlay_copy_to(self, target: Tensor) -> Tensor:
        """`target.copy_(self)`, for vLLM's `copy_weight_`."""
        if _get_current_dispatch_mode():  # vLLM counts what a layer has got by its copies, padding and all.
            return target.copy_(self)
        return self._write(target) if target.shape == self.shape else target.copy_(self._in_full())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], cls):
            return args[1].overlay_copy_to(args[0])
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"A padded tensor cannot be changed in place, as {func} would.")
        args, kwargs = tree_map_only(cls, cls._in_full, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _over(self, source: Tensor, dim: int) -> "PaddedTensor":
        return PaddedTensor(source, dim, self._size, self._runs, self._fill)

    def _in_full(self) -> Tensor:
        return self._write(self._source.new_empty(self.shape))

    def _write(self, target: Tensor) -> Tensor:
        lengths, starts = _stretches(self._runs, self._size)
        for part, start, length in zip(
            target.split_with_sizes(lengths, self._dim), starts, lengths, strict=True
        ):
            if start is None:
                part.fill_(self._fill)
            else:
                # Not waiting for the GPU wins back the time that the cuts and the fills take.
                part.copy_(self._source.narrow(self._dim, start, length), non_blocking=target.is_cuda)
        return target


@functools.cache
def _within(runs: tuple[Run, ...], start: int, length: int) -> tuple[Run, ...]:
    """What is left of the runs in a part of their target."""
    ends = ((run, max(start, run.target), min(start + length, run.target + run.length)) for run in runs)
    return tuple(
        Run(run.source + low - run.target, low - start, high - low) for run, low, high in ends if low < high
    )


@functools.cache
def _stretches(runs: tuple[Run, ...], size: int) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
    """The lengths of the runs and gaps, and where in the source each begins. A gap has None."""
    found: list[tuple[int, int | None]] = []
    done = 0
    for run in runs:
        found += [(run.target - done, None), (run.length, run.source)]
        done = run.target + run.length
    lengths, starts = zip(*(each for each in (*found, (size - done, None)) if each[0]), strict=True)
    return lengths, starts
