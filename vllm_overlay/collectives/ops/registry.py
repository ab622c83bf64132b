"""Every collective, and every kernel that they and their algorithms launch."""

from vllm_overlay.collectives.algorithms import copy_engine, narrow_wire, packed_pair, pipelined
from vllm_overlay.collectives.ops.add_norm import ADD_NORM
from vllm_overlay.collectives.ops.all_reduce import ALL_REDUCE
from vllm_overlay.collectives.ops.gather_scatter import ALL_GATHER, REDUCE_SCATTER
from vllm_overlay.collectives.ops.qk_norm import QK_NORM
from vllm_overlay.collectives.ops.uneven import ALL_GATHERV

COLLECTIVES = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_GATHERV, ADD_NORM, QK_NORM)
"""In the order of timing: an unfused fallback needs the tables of those before it."""
KERNELS = (
    *(kernel for each in COLLECTIVES for kernel in each.kernels),
    copy_engine.KERNEL,
    pipelined.KERNEL,
    packed_pair.KERNEL,
    *(wire.kernel for wire in narrow_wire.WIRES),
)
