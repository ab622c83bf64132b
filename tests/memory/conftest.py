import os

import pytest

from vllm_overlay.memory import page_cache


@pytest.fixture
def disk(tmp_path):
    """A folder whose files can leave the page cache, as those in tmpfs cannot."""
    probe = tmp_path / "probe"
    with probe.open("wb") as file:
        file.write(bytes(1 << 16))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if page_cache.cached_bytes(probe) != 0 and os.statvfs(probe).f_fsid != os.statvfs(__file__).f_fsid:
        pytest.skip("needs a temporary folder on a disk: pass --basetemp")
    probe.unlink()
    return tmp_path
