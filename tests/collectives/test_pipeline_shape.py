"""The grids and chunks of the kernels for large tensors."""

from types import SimpleNamespace

import pytest

from vllm_overlay.collectives.algorithms import pipelined
from vllm_overlay.collectives.algorithms.copy_engine import STAGING_BYTES


@pytest.mark.parametrize("ranks", range(2, 9))
@pytest.mark.parametrize("cell_bytes", [16, 66], ids=["Vectors", "Tiles"])
@pytest.mark.parametrize("sms", [14, 82])
def test_every_block_is_resident_has_work_and_stays_within_the_staging(ranks, cell_bytes, sms):
    mailboxes = SimpleNamespace(size=ranks, launcher=SimpleNamespace(max_row_blocks=lambda _: sms))
    room = STAGING_BYTES // cell_bytes
    for grid in pipelined.GRIDS:
        widths = []
        for piece in (1, 1000, *(1 << power for power in range(12, 28))):
            blocks, warp_groups, width = pipelined.shape(mailboxes, grid, piece, room, None)
            assert 1 <= blocks <= min(grid, sms) and (blocks - 1) * width < piece
            assert pipelined.WARPS - ranks < warp_groups * ranks <= pipelined.WARPS
            assert width % 32 == 0 and blocks * pipelined.SLOTS * ranks * width <= room
            widths.append(width)
        assert widths == sorted(widths) and (widths[0] < widths[-1] or grid == max(pipelined.GRIDS))
