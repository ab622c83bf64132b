"""What the tests of this folder do on each rank, once its worker has started."""

import os
from types import SimpleNamespace

import torch

from tests.p2p.workers import WIDTH


def started(worker):
    overlay = getattr(worker.communicator, "overlay", None)
    return SimpleNamespace(
        plan=overlay and overlay.plan,
        paths=worker.paths,
        calls=worker.cuda.calls.copy(),
        handles=len(worker.cuda.handles),
        bytes_held=worker.cuda.bytes_held,
        nccl_saw=worker.nccl_saw,
        probes=worker.probes,
        log=worker.log,
        history=worker.cuda.history.copy(),
    )


def started_and_summed(worker):
    seen = started(worker)
    assert worker.sums_rightly()
    return seen


def first_forward(worker):
    """Asks for FlashInfer as each kind of caller does. `fused` holds their answers."""
    from vllm.distributed.device_communicators import flashinfer_all_reduce
    from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import _can_use_flashinfer
    from vllm.models.qwen3_5.nvidia.ops.fused_allreduce_norm_quant import _get_workspace

    seen, hidden = started(worker), torch.ones(4, WIDTH, dtype=torch.bfloat16)
    wrapper = worker.communicator.fi_ar_comm
    seen.fused = {
        "MiniMax-M3 and DeepSeek": _can_use_flashinfer(hidden, worker.size)[0],
        "Qwen3.5": _get_workspace(hidden, worker.size) is not None,
        "the communicator": bool(wrapper and wrapper.should_use_fi_ar(hidden)),
    }
    seen.backend = getattr(flashinfer_all_reduce._fi_ar_workspace, "backend", None)
    seen.late_calls = (worker.cuda.calls - seen.calls).total()
    return seen


def first_forward_and_sum(worker):
    seen = first_forward(worker)
    assert worker.sums_rightly()
    return seen


def compile_pass(worker):
    """Whether the pass would fuse, and the overlay's part of the compile cache's key."""
    from vllm import envs
    from vllm.compilation.passes.fusion.allreduce_rms_fusion import AllReduceFusionPass

    # Its patterns trace operators of vLLM's CUDA library.
    AllReduceFusionPass.register_patterns = lambda self: setattr(self, "disabled", False)
    return not AllReduceFusionPass(worker.config).disabled, envs.compile_factors()["vllm_overlay"]


def capture_a_graph(worker):
    seen, custom = started(worker), worker.communicator.ca_comm
    if custom:
        torch.cuda.is_current_stream_capturing = lambda: True
        with custom.capture():
            assert worker.sums_rightly()
    seen.late_buffers = worker.cuda.late_buffers
    return seen


def all_reduces_of_a_split_step(worker):
    """One that is split to hide the experts' traffic, whose all-reduces keep to no one stream."""
    from vllm_overlay.worker import group

    group.dbo_enabled = lambda schedule=None: schedule != "all-reduce-overlap"
    return all_reduces_in_a_graph(worker)


def all_reduces_in_a_graph(worker):
    """Sums a row, and one that ends inside a Vector, in a replayed graph. Then destroys the group."""
    from vllm_overlay.utils.device import captured

    seen, sources, results = started(worker), [torch.empty(n, dtype=torch.bfloat16) for n in (64, 63)], []
    seen.racing, seen.kernels = (
        {each.name for each in worker.communicator.overlay.host.algorithms["all_reduce"]},
        [],
    )

    def step():
        for source in sources:
            before = worker.cuda.launched.copy()
            results.append(worker.communicator.all_reduce(source))
            seen.kernels.append(set(worker.cuda.launched - before))

    with (
        worker.group.graph_capture(SimpleNamespace(stream=torch.cuda.current_stream())),
        captured(step) as graph,
    ):
        for value in (1, 2):
            for source in sources:
                source.fill_(value + worker.number)
            graph.replay()
            assert all((result == 2 * value + 1).all() for result in results)
    worker.communicator.destroy()
    seen.late_buffers, seen.bytes_left = worker.cuda.late_buffers, worker.cuda.bytes_held
    return seen


def reduce_scatter_buffer(worker):
    custom = worker.communicator.ca_comm
    custom.mnnvl_multimem_rs_supported = True
    custom._init_mnnvl_multimem_reduce_scatter_buffer()


def context_parallelism(worker):
    """Whether its direct exchanges, and those of them that use multicast, would go ahead."""
    from vllm.v1.attention.ops.cp_common import direct_cp_enabled, direct_cp_multicast_enabled

    return tuple(
        ask(worker.group, torch.bfloat16, None) for ask in (direct_cp_enabled, direct_cp_multicast_enabled)
    )


def all_to_all(worker):
    return worker.config.parallel_config.all2all_backend


def eplb_communicator(worker):
    return worker.config.parallel_config.eplb_config.communicator, ucx_transports(worker)


def elastic(worker):
    from vllm.platforms import current_platform

    return worker.nccl_saw[0], eplb_communicator(worker), current_platform.is_fully_connected([0, 1])


def embedding_in_peers(worker):
    from vllm_overlay.p2p.hooks.opt_ins import _asked

    worker.config.engram_config = SimpleNamespace(embedding_across_dp=True, cpu_offload=False)
    return _asked(worker.config).embedding_in_peers


def ucx_transports(worker):
    return os.environ.get("UCX_TLS")


def nccl_variables(worker):
    return worker.nccl_saw


def start_again_with_split_groups(worker):
    from vllm_overlay.worker.startup import check_peer_access

    del os.environ["NCCL_P2P_LEVEL"]
    os.environ["VLLM_DISTRIBUTED_USE_SPLIT_GROUP"] = "1"  # Earlier, it would need a real NCCL.
    check_peer_access(worker.config)
