"""Decides how a tensor-parallel group communicates."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from vllm_overlay.machine.model import Machine
from vllm_overlay.settings import AllReduceChoice

MAX_RANKS = 8
OLDEST_GPU = (8, 0)

Path = Literal["none", "upstream", "host", "nccl"]
_WORDS: dict[Path, str] = {
    "none": "nothing to communicate",
    "upstream": "vLLM's own paths",
    "host": "all-reduce through host memory",
    "nccl": "all-reduce through NCCL",
}


@dataclass(frozen=True)
class Request:
    """What the user asked for. Equal on every rank."""

    ranks: int
    hosts: int = 1
    allreduce: AllReduceChoice = "auto"
    nccl_p2p_disabled: bool = False
    custom_all_reduce_disabled: bool = False
    dual_batch_overlap: bool = False


@dataclass(frozen=True)
class Plan:
    path: Path
    peer_memory: bool
    """Whether anything but NCCL may map another GPU's memory."""
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return f"{_WORDS[self.path]} ({'; '.join(self.reasons)})"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def make_plan(machine: Machine, request: Request) -> Plan:
    """`machine` holds the group's GPUs alone, in rank order."""
    if request.ranks < 2:
        return Plan("none", False, ("one GPU",))
    if request.allreduce == "nccl":
        return Plan("nccl", False, ("VLLM_OVERLAY_ALLREDUCE=nccl",))
    if request.hosts > 1:
        return Plan("upstream", False, (f"the group spans {request.hosts} hosts",))
    if request.allreduce == "host":
        return Plan("host", False, ("VLLM_OVERLAY_ALLREDUCE=host",))
    if machine.nvlink_full_mesh:
        return Plan("upstream", True, ("NVLink joins every pair of GPUs",))
    return Plan("host", False, ("not every pair of GPUs has NVLink",))
