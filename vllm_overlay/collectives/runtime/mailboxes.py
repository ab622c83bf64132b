"""One rank's end of a group's mailboxes, and the launch of a kernel over them."""

from collections.abc import Sequence

import torch

from vllm_overlay.collectives.runtime import layout
from vllm_overlay.collectives.runtime.launcher import Launcher
from vllm_overlay.collectives.runtime.layout import LANES, PAYLOAD, VECTOR_BYTES
from vllm_overlay.distributed.host_memory import share_host_memory
from vllm_overlay.distributed.peer_memory import share_peer_memory
from vllm_overlay.distributed.vote import SetUp
from vllm_overlay.utils import device as gpu
from vllm_overlay.utils.sizes import cdiv

Islands = Sequence[Sequence[int]]


class Mailboxes:
    """Allocates a group's mailboxes, and launches kernels over them.

    Ranks of one of the `islands` write into each other's GPUs. All other pairs go through host memory.
    All ranks must make the same calls in the same order. What is launched depends on shapes alone.
    Every tensor must be dense and aligned to 16 bytes, and so must every row and piece of one.
    """

    def __init__(self, set_up: SetUp, launcher: Launcher, islands: Islands = ()) -> None:
        self.launcher, self.abort_state, self.device = launcher, launcher.abort_state, launcher.device
        self.rank, self.size, self.islands = set_up.rank, set_up.size, islands
        size, ranks = layout.INBOX_BYTES, range(self.size)
        own = sorted(next((island for island in islands if self.rank in island), [self.rank]))
        self.island = self.counterparts = 0
        """As bits: this rank's island, and the ranks with its place in theirs. 0 unless several are alike."""
        if len({len(island) for island in islands}) == 1 and 1 < len(islands) < self.size:
            self.island = sum(1 << rank for rank in own)
            self.counterparts = sum(1 << sorted(island)[own.index(self.rank)] for island in islands)
        on_host = share_host_memory(set_up, size).device_addresses if len(islands) != 1 else ()
        on_gpus = share_peer_memory(set_up, bytes(size), own) if islands else on_host
        memories = [on_gpus if peer in own else on_host for peer in ranks]
        outboxes = tuple(memories[peer][peer] for peer in ranks)
        inboxes = tuple(memories[peer][self.rank] for peer in ranks)
        with set_up.step("prepare its mailboxes"):
            self.counts = torch.zeros(
                layout.inbox_room(self.size), self.size, LANES, dtype=torch.int32, device=self.device
            )
            addresses = self.abort_state.device_address, self.counts.data_ptr()
            self._kernels = launcher.bind(layout.Group(outboxes, inboxes, *addresses, self.rank, self.size))
            self.max_blocks = launcher.max_blocks()
            torch.cuda.synchronize(self.device)
        set_up.borrowed.callback(torch.cuda.synchronize, self.device)

    def blocks_for(self, size: int, shares: int = 1) -> int:
        """The grid that sends one of `shares` parts of `size` bytes, a message a block."""
        return min(cdiv(size, VECTOR_BYTES * shares * PAYLOAD), self.max_blocks)

    def launch(
        self,
        spec: layout.KernelSpec,
        dtype: torch.dtype,
        job: layout.Job,
        amount: int,
        blocks: int,
        warp_groups: int = 1,
    ) -> None:
        """Launches a kernel on the current stream. Ranks that differ in it or in `amount` get an error."""
        stream = self.launcher.stream() if spec.communicates else gpu.stream_handle(self.device)
        if blocks:
            kernel, number = self._kernels[spec.name, dtype]
            # Ranks compare this plus a message count, so spread the calls far apart.
            job.call.op_tag = (amount * len(self._kernels) + number) * 0x9E3779B1 & 0xFFFFFFFF
            kernel.launch(job, blocks, warp_groups, stream)
