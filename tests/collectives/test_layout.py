"""The host's copy of the structures and constants agrees with csrc/, by the GPU's own compiler."""

import ctypes
import shutil

import pytest

from vllm_overlay import resources
from vllm_overlay.collectives.algorithms import packed_pair, pipelined
from vllm_overlay.collectives.ops import qk_norm
from vllm_overlay.collectives.ops.registry import KERNELS
from vllm_overlay.collectives.runtime import compiler, layout
from vllm_overlay.plan.decide import MAX_RANKS

CONSTANTS = {
    "kMaxRanks": MAX_RANKS,
    "kMaxWarps": layout.MAX_WARPS,
    "kPayload": layout.PAYLOAD,
    "kSlots": layout.SLOTS,
    "sizeof(Vector)": layout.VECTOR_BYTES,
    "kLate": layout.Fault.LATE.value,
    "kPeerExited": layout.Fault.PEER_EXITED.value,
    "kOtherCall": layout.Fault.OTHER_CALL.value,
}
OWN_CONSTANTS = {
    "all_reduce": {"kDuplexChannels": layout.MAX_WARP_GROUPS // layout.MAX_DUPLEX_WARP_GROUPS},
    "qk_norm": {"kTokensPerMessage": qk_norm.TOKENS_PER_MESSAGE},
    "narrow_wire": {"sizeof(Tile)": layout.TILE_BYTES},
    "packed_pair": {"kPairChannels": packed_pair.CHANNELS},
    "pipelined": {"kPipelineSlots": pipelined.SLOTS, "kPipelineWarps": pipelined.WARPS},
}


@pytest.mark.parametrize(("file", "job"), sorted({(kernel.file, kernel.job) for kernel in KERNELS}, key=str))
def test_sizes_and_offsets_agree(file, job, tmp_path):
    facts = CONSTANTS | OWN_CONSTANTS.get(file, {})
    for kind in (layout.AbortState, layout.Group, layout.Call, job):
        facts[f"sizeof({kind.__name__})"] = ctypes.sizeof(kind)
        for name, _ in kind._fields_:
            facts[f"__INTADDR__(&(({kind.__name__}*)0)->{name})"] = getattr(kind, name).offset
    source = shutil.copytree(resources.folder("csrc"), tmp_path / "csrc") / f"{file}.cu"
    claims = "".join(f'static_assert({fact} == {value}, "{fact}");\n' for fact, value in facts.items())
    source.write_text(source.read_text() + claims)
    assert compiler.compile_into(tmp_path, source, 80).exists()
