"""The tuned path: mailboxes that have proved themselves, used for the sizes at which they beat NCCL."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from vllm_overlay.comm.control import Control
from vllm_overlay.comm.host_memory import share_host_memory
from vllm_overlay.comm.mailboxes import FORMATS, METHODS, Mailboxes
from vllm_overlay.comm.proof import prove
from vllm_overlay.comm.timing import Route, time_routes
from vllm_overlay.comm.vote import SetUp
from vllm_overlay.kernels.layout import VECTOR_BYTES, inbox_bytes
from vllm_overlay.plan.table import NCCL, make_table

_PROOF_DEADLINE = 5.0
"""Seconds. The ranks have just voted, so none is far behind."""
_BYTES_A_TOKEN = 8
"""What the QK norm exchanges."""


@dataclass(frozen=True)
class Options:
    device: torch.device
    names: Sequence[int]
    """What errors call each rank."""
    deadline: float
    rival: Route | None
    """NCCL's all-reduce. With None, ours takes every size."""
    qk_norm: bool = False


class TunedPath:
    """Build it through Vote.set_up. A call that returns None is NCCL's, on every rank alike."""

    def __init__(self, options: Options, set_up: SetUp) -> None:
        started = time.monotonic()
        self.control = Control(set_up, options.names, _PROOF_DEADLINE)
        inboxes = share_host_memory(set_up, inbox_bytes(set_up.size)).device_addresses
        self.mailboxes = Mailboxes(set_up, options.device, inboxes, self.control, options.qk_norm)
        prove(set_up, self.mailboxes)
        self._routes: dict[str, Route] = {
            method.replace("_", "-"): partial(self.mailboxes.all_reduce, method) for method in METHODS
        }
        rivals = {NCCL: options.rival} if options.rival else {}
        self.timings = time_routes(set_up, options.device, self._routes | rivals)
        self.table = make_table(self.timings)
        with set_up.step("finish the timed calls"):
            self.control.check()
        self.control.set_deadline(options.deadline)
        self.seconds_to_start = time.monotonic() - started

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor | None:
        route = self._routes.get(self.table.route(tensor.nbytes))
        if route is None or tensor.dtype not in FORMATS:
            return None
        # The kernel sees memory in its own order, and a rank's strides are its own affair.
        source = _aligned(tensor.contiguous())
        result = torch.empty_like(source)
        route(source, result)
        return result if source is tensor else torch.empty_like(tensor).copy_(result)

    def qk_norm(
        self, qkv: torch.Tensor, q_weight: torch.Tensor, k_weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Norms the Q and K at the start of each row of `qkv`, across all ranks' heads."""
        tokens = qkv.shape[0]
        if (
            not self.mailboxes.has_qk_norm
            or self.table.route(tokens * _BYTES_A_TOKEN) == NCCL
            or not (qkv.dtype == q_weight.dtype == k_weight.dtype and qkv.dtype in FORMATS)
            or any(part.shape[-1] * part.element_size() % VECTOR_BYTES for part in (qkv, q_weight, k_weight))
        ):
            return None
        qkv, *weights = (_aligned(part.contiguous()) for part in (qkv, q_weight, k_weight))
        q, k = (qkv.new_empty(tokens, weight.numel()) for weight in weights)
        self.mailboxes.qk_norm(qkv, weights, (q, k), epsilon)
        return q, k


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Alignment may differ between ranks, so it costs a copy and never changes the route."""
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor
