"""What `suggest` was asked, and the command that a layout comes to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.fit.advice import Flags, words_of
from vllm_overlay.fit.layouts.scoring import Aim
from vllm_overlay.fit.layouts.shapes import MAX_GPUS
from vllm_overlay.fit.target import Target
from vllm_overlay.fit.unlike_cards import OLDEST, capability
from vllm_overlay.machine import link_timings, visible
from vllm_overlay.machine.model import Gpu
from vllm_overlay.preflight.arguments import parse_arguments, read_flags
from vllm_overlay.preflight.finding import Finding
from vllm_overlay.preflight.run import run_checks
from vllm_overlay.sharding.stages import PARTITION

_SHAPE_FLAGS = {
    "tensor": "tensor_parallel_size",
    "stages": "pipeline_parallel_size",
    "replicas": "data_parallel_size",
    "context": "prefill_context_parallel_size",
    "experts": "enable_expert_parallel",
}


@dataclass(frozen=True)
class SearchSpec:
    target: Target
    arguments: tuple[str, ...]
    """The model and the user's flags."""
    aim: Aim
    cache: Path
    """Where this machine's own timings would be."""

    def check(self) -> None:
        """Raises OverlayError for what no layout can be weighed for."""
        if self.target.only_a_size:
            raise OverlayError(
                'a size does not say how many cards there are. Name them: --gpus "2x RTX 3090".'
            )
        if not self.target.context.arguments.one_host:
            raise OverlayError(
                "it weighs the cards of one host. For several hosts or Ray, use `vllm-overlay fit`."
            )
        if len(self.target.gpus) > MAX_GPUS:
            raise OverlayError(f"it weighs up to {MAX_GPUS} GPUs. Choose some with CUDA_VISIBLE_DEVICES.")

    @cached_property
    def given(self) -> frozenset[str]:
        """The flags that stay as they are, by their Python names."""
        return frozenset(read_flags(self.arguments)[0])

    @cached_property
    def split(self) -> tuple[int, ...] | None:
        """The user's own layers for each stage."""
        if not (text := self.target.context.environ.get(PARTITION)):
            return None
        try:
            return tuple(int(count) for count in text.split(","))
        except ValueError:
            raise OverlayError(
                f"{PARTITION} is {text[:40]!r}. Give each stage's layers, such as 48,32."
            ) from None

    @cached_property
    def fixed(self) -> dict[str, int]:
        """The fields of a Shape that the user chose."""
        parsed = self.target.context.arguments
        fixed = {
            field: int(getattr(parsed, flag)) for field, flag in _SHAPE_FLAGS.items() if flag in self.given
        }
        return {"stages": len(self.split)} | fixed if self.split else fixed

    @cached_property
    def pool(self) -> list[int]:
        """The positions of the GPUs that vLLM can run on."""
        gpus = self.target.context.machine.gpus
        return [at for at in self.target.positions if capability(gpus[at]) >= OLDEST]

    def timings(self, gpus: Sequence[Gpu]) -> Sequence[tuple[int, float]]:
        return (
            link_timings.read(self.cache, [gpu.uuid or "" for gpu in gpus])
            if all(g.uuid for g in gpus)
            else ()
        )

    def command(
        self, flags: Flags, positions: Sequence[int], split: Sequence[int] | None
    ) -> tuple[list[str], dict[str, str]]:
        """The arguments and variables of `vllm serve`."""
        context, variables = self.target.context, {}
        gpus = context.machine.gpus
        alike = len({(gpu.name, gpu.memory_bytes) for gpu in gpus}) == 1
        usual = (
            alike
            and list(positions) == list(range(len(positions)))
            and visible.VARIABLE not in context.environ
        )
        if not usual:
            variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
            if "device_ids" not in self.given:
                variables[visible.VARIABLE] = ",".join(str(gpus[at].index) for at in positions)
        if split:
            variables[PARTITION] = ",".join(map(str, split))
        added = {name: value for name, value in flags.items() if name not in self.given}
        return [*self.arguments, *words_of(added)], variables

    def errors(self, arguments: Sequence[str], variables: Mapping[str, str]) -> list[Finding]:
        """What `doctor` says will stop this command."""
        context = self.target.context
        asked = replace(context, given=parse_arguments(arguments), environ={**context.environ, **variables})
        return [finding for finding in run_checks(asked) if finding.severity == "error"]
