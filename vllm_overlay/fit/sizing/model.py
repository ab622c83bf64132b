"""A model with `vllm serve`'s arguments, ready to be sized, after `absent_gpu.install`."""

import contextlib
import functools
import io
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from vllm.config import VllmConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.models import ModelRegistry
from vllm.transformers_utils import config as model_files
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_overlay.errors import OverlayError
from vllm_overlay.fit import folder
from vllm_overlay.fit.advice import Flags
from vllm_overlay.fit.child import reason
from vllm_overlay.fit.sizes import Refused, Sizes, UnknownModel
from vllm_overlay.fit.sizing import measure, refusals


@dataclass(frozen=True)
class ModelSizer:
    args: Namespace
    values: dict[str, Any]
    """Its config.json."""
    notes: tuple[str, ...]

    @classmethod
    def read(cls, arguments: list[str], scratch: Path) -> "ModelSizer":
        args = parse(arguments)
        args.model, notes = folder.readable_model(args.model, scratch)
        args.trust_remote_code = False
        values = _config_values(args)
        _check_shapes(values)
        return cls(args, values, (*notes, *_read_without_remote_code(values)))

    @property
    def architecture(self) -> str | None:
        return next(iter(_architectures(self.values)), None)

    def size(self, changes: Flags) -> Sizes:
        """Raises Refused for what this card cannot run, OverlayError for bad flags, or UnknownModel."""
        config = self._configure(changes)
        try:
            return measure.measure(self.args, changes, config)
        except OverlayError:
            raise
        except Exception as error:
            if refusals.is_vllms_own(error):
                raise Refused(reason(error)) from None
            raise UnknownModel(f"vLLM could not build the model with these flags: {reason(error)}") from None

    def checkpoint_bytes(self) -> int | None:
        try:
            tensors = model_files.get_safetensors_params_metadata(
                self.args.model, revision=self.args.revision
            )
            return sum(end - start for start, end in (t["data_offsets"] for t in tensors.values())) or None
        except Exception:  # Headers are optional, and the hub has many ways to withhold them.
            return None

    def size_by_headers(self, checkpoint: int | None) -> Sizes | None:
        """Sizes a quantisation that vLLM cannot build. The headers give all that depends on it."""
        if not (checkpoint and "quantization_config" in self.values):
            return None
        overrides = {**self.args.hf_overrides, "quantization_config": None}
        plain = measure.resized(self.args, {"quantization": None, "hf_overrides": overrides})
        return plain and _scaled(plain, checkpoint)

    def _configure(self, changes: Flags) -> VllmConfig:
        try:
            return measure.configure(self.args, changes)
        except OverlayError:
            raise
        except Exception as error:
            if not _vllm_implements(self.values):
                names = ", ".join(_architectures(self.values)) or "none is named"
                raise UnknownModel(
                    f"vLLM does not know this architecture ({names}). "
                    "It will not start unless a plugin or the model's own code brings it."
                ) from None
            if "trust_remote_code" in str(error) or "failed to be inspected" in str(error):
                raise UnknownModel(reason(error)) from None
            if refusals.concerns_the_card(error):
                raise Refused(reason(error)) from None
            raise OverlayError(f"vLLM will not start this model with these flags: {reason(error)}") from None


@functools.cache
def _parser() -> Any:
    parser = FlexibleArgumentParser(prog="vllm")
    make_arg_parser(parser.add_subparsers().add_parser("serve"))
    return parser


def parse(arguments: list[str]) -> Namespace:
    printed = io.StringIO()
    parser = _parser()
    try:
        with contextlib.redirect_stderr(printed):
            args: Namespace = parser.parse_args(["serve", *arguments])
    except (SystemExit, Exception) as error:
        problem = printed.getvalue().partition("error: ")[2].strip() or reason(error)
        raise OverlayError(f"vLLM rejects these flags: {problem}. See `vllm serve --help`.") from None
    args.model = args.model_tag or args.model
    return args


def _config_values(args: Namespace) -> dict[str, Any]:
    source = args.hf_config_path or args.model
    if Path(source, "params.json").is_file():
        return {}
    try:
        return transformers.PreTrainedConfig.get_config_dict(
            source, revision=args.revision, token=args.hf_token
        )[0]
    except Exception as error:
        raise OverlayError(
            f"{source} is not a folder here, and its config could not be fetched from the hub. Check the "
            f"name, the network and HF_TOKEN. ({reason(error)})"
        ) from None


def _check_shapes(values: dict[str, Any]) -> None:
    """Refuses a dimension below 1, by which vLLM would divide or build a model of no layers."""
    for part in (values, values.get("text_config")):
        for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"):
            if isinstance(part, dict) and isinstance(part.get(name), int) and part[name] < 1:
                raise OverlayError(f"The config's {name} is {part[name]}. It must be 1 or more.")


def _architectures(values: dict[str, Any]) -> list[str]:
    names = values.get("architectures")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _vllm_implements(values: dict[str, Any]) -> bool:
    return any(name in ModelRegistry.get_supported_archs() for name in _architectures(values))


def _read_without_remote_code(values: dict[str, Any]) -> list[str]:
    """Registers a plain config class, where vLLM has the model and only that class is remote code."""
    kind = values.get("model_type")
    if not (isinstance(kind, str) and "auto_map" in values and _vllm_implements(values)):
        return []
    if kind in transformers.CONFIG_MAPPING or kind in model_files._CONFIG_REGISTRY:
        return []
    transformers.AutoConfig.register(
        kind, type("Plain", (transformers.PreTrainedConfig,), {"model_type": kind})
    )
    return ["The model's own code was not run, so its config was read as plain values."]


def _scaled(sizes: Sizes, checkpoint: int) -> Sizes:
    scale = checkpoint / (sum(stage.weight_bytes for stage in sizes.stages) * sizes.tensor_parallel)
    stages = (
        replace(
            stage,
            weight_bytes=round(stage.weight_bytes * scale),
            offloadable=tuple(int(size * scale) for size in stage.offloadable),
            prefetched_bytes=int(stage.prefetched_bytes * scale),
        )
        for stage in sizes.stages
    )
    return replace(sizes, stages=tuple(stages))
