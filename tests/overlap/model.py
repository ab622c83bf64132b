"""What test_model.py does on each rank: a small model of vLLM's layers, compiled in pieces by vLLM."""

import threading
from types import SimpleNamespace
from unittest import mock

import torch

from tests.overlap import streams
from tests.worker.compiled_start import spare_the_compiler
from vllm_overlay.collectives.ops.collective import Shapes
from vllm_overlay.overlap import calibration, halves
from vllm_overlay.overlap.hooks import steps

WIDTH, MAX_TOKENS = 64, 64
faults, shared_experts = [], []
workspace = SimpleNamespace(tokens=0, locked=False)


def _register_operators():
    from vllm.forward_context import get_forward_context
    from vllm.utils.torch_utils import direct_register_custom_op

    def attend(q: torch.Tensor, v: torch.Tensor, output: torch.Tensor) -> None:
        """Every token depends on all before it."""
        output.copy_((q * v).float().cumsum(0).tanh())

    def route(x: torch.Tensor) -> torch.Tensor:
        """Reads the step's padding as a MoE router does. A half that is told to fails here."""
        if faults and faults[0] == (threading.current_thread() is not threading.main_thread()):
            shared_experts[0]._output[0] = x
            raise ZeroDivisionError("planted")
        assert len(x) <= workspace.tokens or not workspace.locked, "The workspace is locked."
        workspace.tokens = max(workspace.tokens, len(x))
        padding = get_forward_context().is_padding
        return x.clone() if padding is None else x.masked_fill(padding[: len(x), None], 0)

    direct_register_custom_op("attend", attend, ["output"], lambda *_: None, dispatch_key="CPU")
    return torch.library.custom_op("tests::route", route, mutates_args=()).register_fake(torch.empty_like)


def _model_class():
    from vllm.compilation.decorators import support_torch_compile
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
    from vllm.model_executor.layers.layernorm import RMSNorm

    @support_torch_compile
    class Model(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            random = torch.Generator().manual_seed(vllm_config.parallel_config.rank)
            self.norm = RMSNorm(WIDTH).bfloat16()
            shared_experts.append(shared := object.__new__(SharedExperts))
            torch.nn.Module.__init__(shared)
            self.shared, shared._output = shared, [None, None]
            self.qkv, self.out, self.down = (
                torch.nn.Parameter((torch.randn(WIDTH, WIDTH * times, generator=random) / 8).bfloat16())
                for times in (2, 1, 1)
            )

        def forward(self, hidden: torch.Tensor):
            residual = hidden
            for _ in range(3):
                q, v = (hidden @ self.qkv).chunk(2, dim=-1)
                output = torch.empty(hidden.shape, dtype=hidden.dtype)
                torch.ops.vllm.attend(q.view(-1, 4, 16), v.view(-1, 4, 16), output.view(-1, 4, 16))
                hidden, residual = self.norm(tensor_model_parallel_all_reduce(output @ self.out), residual)
                partial = torch.ops.tests.route(hidden) @ self.down
                hidden, residual = self.norm(tensor_model_parallel_all_reduce(partial), residual)
            return hidden

    return Model


def shrink_calibration(rank, config, gain=True):
    """With `gain`, halves are timed as faster from 16 tokens and as slower at 8."""
    time_calls, config.scheduler_config.max_num_batched_tokens = calibration.time_calls, MAX_TOKENS
    calibration.FEWEST_TOKENS, calibration._REPLAYS, steps._TOKEN_ALIGNMENT = 8, 1, 4
    rank.overlay.overlap._shapes = Shapes(WIDTH)

    def timed(set_up, calls, *more, **named):
        time_calls(set_up, calls, *more, **named)
        rows = {len(each) for each in calls["whole"].args if getattr(each, "dim", int)() == 2}
        tokens = max(rows - {WIDTH, 3}, default=WIDTH)  # Weights and M-RoPE's positions have other rows.
        return {each: 10 if each == "whole" else 8 if gain and tokens >= 16 else 11 for each in calls}

    calibration.time_calls = timed


def start(rank, backend, gain=True, context=MAX_TOKENS):
    """Compiles, warms up and calibrates."""
    from vllm import ir
    from vllm.config import CompilationMode, CUDAGraphMode, get_current_vllm_config
    from vllm.forward_context import set_forward_context

    from vllm_overlay.worker import startup

    spare_the_compiler()
    _register_operators()
    config = get_current_vllm_config()
    vars(config.compilation_config).update(
        compile_sizes=[],
        mode=CompilationMode.VLLM_COMPILE,
        backend=backend,
        cudagraph_mode=CUDAGraphMode.NONE,
        splitting_ops=["vllm::attend"],
    )
    config.parallel_config.rank, rank.group.use_custom_op_call = rank.number, True
    shrink_calibration(rank, config, gain)
    events, model = streams.install(rank.cuda), _model_class()(vllm_config=config)

    def step(tokens, padded=0):
        hidden = torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(tokens)).bfloat16()
        padding = torch.arange(tokens) >= tokens - padded
        events.clear()
        with (
            torch.inference_mode(),
            ir.enable_torch_wrap(True),
            set_forward_context(None, config, is_padding=padding),
        ):
            return model(hidden)

    whole = {tokens: step(tokens, 3) for tokens in (context, 37, 13, 11)}
    workspace.locked, config.scheduler_config.max_num_seqs = True, 1
    with (
        ir.enable_torch_wrap(True),
        mock.patch.object(config, "model_config", SimpleNamespace(max_model_len=context)),
    ):
        startup.begin_serving(SimpleNamespace(get_model=lambda: model))
    return step, whole, events


def same_in_halves(rank, backend, gain=True, context=MAX_TOKENS):
    """Returns the log, whether the graph came from the cache, and each step's order of events."""
    from vllm.compilation.counter import compilation_counter

    step, whole, events = start(rank, backend, gain, context)
    orders = {}
    for tokens, expected in whole.items():
        torch.testing.assert_close(step(tokens, 3), expected, atol=0.05, rtol=0.02)
        orders[tokens] = " ".join(events)
    return rank.log[1:], compilation_counter.num_aot_artifacts_loaded == 1, orders


def with_a_fault(rank, in_second_half):
    """Both ranks fail at one place. Returns the error. The next step must be right."""
    step, whole, _ = start(rank, "eager")
    faults.append(in_second_half)
    try:
        step(37)
    except ZeroDivisionError as error:
        faults.clear()
        torch.testing.assert_close(step(37, 3), whole[37], atol=0.05, rtol=0.02)
        return str(error)
    return None


def with_a_fault_at_start_up(rank, failing, while_timed=False, stuck=False):
    """Returns the log. The steps that follow must be right. `stuck` stands for NCCL, which never gives up."""
    if stuck:
        calibration._DRAIN_SECONDS, streams.busy = 0.1, rank.number == 1
    planted, rehearse = [True] * (rank.number in failing), calibration._rehearse
    if while_timed:
        calibration._rehearse = lambda *arguments: (rehearse(*arguments), faults.extend(planted))
    else:
        faults.extend(planted)
    step, whole, _ = start(rank, "eager")
    assert shared_experts[0]._output == [None, None] and rank.overlay.overlap._relay._error is None
    torch.testing.assert_close(step(37, 3), whole[37], atol=0, rtol=0)
    return rank.log[1:]


def with_the_halves_swapped(rank):
    join = halves.join
    halves.join = lambda cut, first, second: join(cut, second, first)
    start(rank, "eager")
    return rank.overlay.overlap.choice, rank.log[1:]


def with_a_full_gpu(rank):
    empty = torch.empty

    def refusing(*size, **named):
        if rank.number == 1 and size == (MAX_TOKENS * WIDTH * 8,):
            raise torch.OutOfMemoryError
        return empty(*size, **named)

    def has_room(*arguments):
        with mock.patch("torch.empty", refusing):
            return calibration.has_room(*arguments)

    steps.has_room = has_room
    start(rank, "eager")
    return rank.overlay.overlap.choice, rank.log[1:]
