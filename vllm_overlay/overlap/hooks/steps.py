"""Decides which of a rank's steps run in halves, and runs them so."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, VllmConfig
from vllm.forward_context import get_forward_context, set_forward_context

from vllm_overlay.collectives.algorithms.algorithm import Algorithm
from vllm_overlay.collectives.communicator import HostCommunicator
from vllm_overlay.collectives.ops.collective import Shapes
from vllm_overlay.distributed.vote import SetUp, Vote
from vllm_overlay.errors import OverlayError
from vllm_overlay.overlap import eager, halves
from vllm_overlay.overlap.calibration import Choice, Trial, calibrate, drain, has_room
from vllm_overlay.overlap.piece import Piece, as_tuple
from vllm_overlay.overlap.relay import Relay

logger = logging.getLogger("vllm.overlay")

_TOKEN_ALIGNMENT = 64
"""The first half is a multiple of this, so both start on a GEMM's tile and on an aligned address."""


class Overlap:
    """The pieces of a rank's models, and from what size they run in halves."""

    def __init__(self, config: VllmConfig, host: HostCommunicator, shapes: Shapes) -> None:
        self._config, self._host, self._shapes = config, host, shapes
        self.pieces: list[Piece] = []
        self.refusals: list[str] = []
        """Why each other piece that communicates has no cut."""
        self.choice: Choice | None = None
        self._started = False

    def start(self, vote: Vote, model: torch.nn.Module) -> None:
        """Decides for all ranks, after the warm-up, and logs the outcome."""
        torch.cuda.synchronize()  # A fault of the warm-up's last kernels is not overlap's.
        outcome = _obstacle(self._config) or vote.set_up("overlap", partial(self._calibrate, model))
        if outcome is None:
            outcome = str(vote.failures["overlap"]).removesuffix(".")
            if not vote.set_up("the collectives of overlap's trial", partial(drain, self._host)):
                raise OverlayError(f"While trying overlap, {outcome}. Set VLLM_OVERLAY_OVERLAP=off.")
            _forget_unfinished_layers(model)
        self._started = True
        for piece in self.pieces:
            piece.sample = None
        torch.cuda.empty_cache()  # vLLM has sized the KV cache with none cached.
        if isinstance(outcome, Choice):
            self.choice = outcome
        if vote.rank == 0:
            logger.info("vllm-overlay overlap: %s", self._describe(outcome))

    def call(self, piece: Piece, arguments: Sequence[Any]) -> Any:
        if not self._started and piece.sample is None:
            piece.remember(arguments)
        if self.choice and _pays(self.choice, halves.count_tokens(piece.cut, arguments) or 0):
            return self._piece_in_halves(piece, arguments, self.choice.algorithm)
        return piece.run(*arguments)

    def _forward(
        self,
        model: eager.EagerModel,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        arguments = (input_ids, positions, intermediate_tensors, inputs_embeds)
        if self.choice and _pays(self.choice, positions.shape[-1]):
            return self._model_in_halves(model, model.whole, arguments, self.choice.algorithm)
        return model.whole(*arguments)

    def _piece_in_halves(self, piece: Piece, arguments: Sequence[Any], algorithm: Algorithm | None) -> Any:
        tokens = halves.count_tokens(piece.cut, arguments) or 0
        first, second = self._in_halves(
            tokens, lambda part: piece.run(*halves.take(piece.cut, arguments, part)), algorithm
        )
        joined = halves.join(piece.cut, as_tuple(first), as_tuple(second))
        return type(first)(joined) if isinstance(first, tuple | list) else joined[0]

    def _model_in_halves(
        self,
        model: eager.EagerModel,
        forward: Callable[..., Any],
        arguments: Sequence[Any],
        algorithm: Algorithm | None,
    ) -> Any:
        tokens = arguments[1].shape[-1]
        with model.meeting(self._relay):
            results = self._in_halves(tokens, lambda part: forward(*eager.take(arguments, part)), algorithm)
        return eager.join(*results)

    def _in_halves(self, tokens: int, work: Callable[[range], Any], algorithm: Algorithm | None) -> list[Any]:
        middle = round(tokens / 2 / _TOKEN_ALIGNMENT) * _TOKEN_ALIGNMENT
        parts, context = (range(middle), range(middle, tokens)), get_forward_context()
        padding = context.is_padding
        paddings = [None if padding is None else padding[part.start : part.stop] for part in parts]

        def enter(half: int) -> None:
            """A MoE router reads which of its tokens are padding."""
            context.is_padding = paddings[half]

        with ExitStack() as stack:
            stack.callback(setattr, context, "is_padding", padding)
            stack.enter_context(self._host.detoured(self._relay.detour, algorithm))
            return self._relay.run(lambda half: work(parts[half]), enter)

    def _calibrate(self, root: torch.nn.Module, set_up: SetUp) -> Choice | str:
        if model := eager.find(root):
            layers = model.trial_layers
            arguments = partial(model.trial_arguments, mrope=self._config.model_config.uses_mrope)
            in_halves = partial(self._model_in_halves, model, layers)
            with model.on_trial(), ExitStack() as unless_chosen:
                unless_chosen.callback(model.release)
                outcome = self._try(Trial(arguments, layers, in_halves, list), root, set_up)
                if isinstance(outcome, Choice):
                    unless_chosen.pop_all()
                    model.module.forward = partial(self._forward, model)
            return outcome
        pieces = [piece for piece in self.pieces if piece.sample]
        if not pieces:
            return self.refusals[0] if self.refusals else "the model is not compiled in pieces"
        piece = pieces[len(pieces) // 2]
        in_halves = partial(self._piece_in_halves, piece)
        return self._try(Trial(piece.make_arguments, piece.run, in_halves, piece.rows), root, set_up)

    def _try(self, trial: Trial, root: torch.nn.Module, set_up: SetUp) -> Choice | str:
        device, max_tokens = self._host.mailboxes.device, largest_step(self._config)
        widest = max(getattr(layer, "output_size_per_partition", 0) for layer in root.modules())
        if not has_room(set_up, self._shapes, widest, max_tokens, device):
            return "the KV cache leaves too little memory for a step's halves"
        self._relay = Relay(device)
        set_up.owned.callback(self._relay.close)
        with torch.inference_mode(), set_forward_context(None, self._config):
            return calibrate(self._host, self._shapes, trial, max_tokens, set_up)

    def _describe(self, outcome: Choice | str) -> str:
        if isinstance(outcome, str):
            return f"off, since {outcome}"
        whole = f"; {len(self.refusals)} of the model's pieces stay whole, since " if self.refusals else ""
        return str(outcome) + whole + "".join(self.refusals[:1])


def splits_steps(config: VllmConfig) -> bool:
    """Whether vLLM's own overlap is at work. One replica has no expert traffic for it to hide."""
    parallel = config.parallel_config
    idle = parallel.data_parallel_size == 1 and parallel.dbo_schedule == "dispatch-combine-overlap"
    return bool(parallel.use_ubatching and not idle)


def largest_step(config: VllmConfig) -> int:
    """The tokens of vLLM's profile run. It sizes the MoE layers' workspace, which cannot grow afterwards."""
    tokens, requests = config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs
    slots = config.speculative_config.max_num_new_slots_for_drafting if config.speculative_config else 0
    for_drafts = min(requests, tokens // (1 + slots)) * slots
    return int(min(tokens - for_drafts, requests * config.model_config.max_model_len))


def _forget_unfinished_layers(model: torch.nn.Module) -> None:
    """A MoE layer that fails keeps its shared experts' result, and its next call would assert."""
    from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts

    for module in model.modules():
        if isinstance(module, SharedExperts):
            module._output = [None, None]


def _obstacle(config: VllmConfig) -> str | None:
    """What in the server's options ties a layer to the whole step, or to one order of rounding."""
    parallel, offload = config.parallel_config, config.offload_config
    obstacles = {
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
        "--enable-dbo splits steps itself": splits_steps(config),
        "LoRA maps the whole step's tokens to adapters": config.lora_config,
        "replicas exchange whole steps": parallel.data_parallel_size > 1,
        "prefill is split over ranks": parallel.prefill_context_parallel_size > 1,
        "EPLB counts whole steps": parallel.enable_eplb,
        "routed experts are recorded for whole steps": config.aux_output_config.enable_return_routed_experts,
        "offloaded weights would cross the link twice": offload.uva.cpu_offload_gb,
        "weights are prefetched for whole steps": offload.prefetch.offload_group_size,
        "a half may need a kernel compiled, which --jit-monitor-mode forbids": (
            config.observability_config.jit_monitor_mode == "error"
        ),
        "the model is compiled whole": config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _pays(choice: Choice, tokens: int) -> bool:
    """A step that gets a CUDA graph stays whole."""
    return tokens >= choice.from_tokens and not torch.cuda.is_current_stream_capturing()
