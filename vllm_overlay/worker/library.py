"""The preflight of `LLM` and `AsyncLLM`, which have arguments and no command line."""

import dataclasses
import inspect
import json
import os
from collections.abc import Iterator
from enum import Enum
from functools import partial
from typing import Any

from vllm.platforms import current_platform

from vllm_overlay.errors import OverlayError
from vllm_overlay.preflight.arguments import ServeArguments, parse_arguments
from vllm_overlay.preflight.context import CheckContext
from vllm_overlay.preflight.finding import Finding
from vllm_overlay.preflight.hooks import act_on
from vllm_overlay.preflight.installed import InstalledVllm
from vllm_overlay.preflight.run import broken, examine_machine, run_checks
from vllm_overlay.settings import read_settings
from vllm_overlay.supervision.files import remove_abandoned
from vllm_overlay.supervision.hooks.library import in_a_server


class PreflightError(OverlayError, ValueError):
    """A certain failure. It is a ValueError, as vLLM's own refusals of arguments are."""


def check(engine_args: Any) -> None:
    """Applies the preflight's remedies and logs its warnings. Raises where a server would exit."""
    settings = read_settings()
    ours = current_platform.is_cuda() or current_platform.is_cpu() or current_platform.is_unspecified()
    if settings.preflight == "off" or not ours or in_a_server():
        return
    try:
        remove_abandoned()  # What a killed server left in /dev/shm must not count against this engine.
        findings = _findings(engine_args)
    except Exception as error:  # A bug of ours must not keep an engine from starting.
        findings = [broken("preflight", error)]
    try:
        act_on(findings, settings)
    except SystemExit:
        raise PreflightError("\n".join(str(each) for each in findings if each.severity == "error")) from None


def _findings(engine_args: Any) -> list[Finding]:
    try:
        arguments = arguments_of(engine_args)
    except OverlayError:
        return []  # vLLM is about to judge the same values.
    environ = dict(os.environ) | ({"VLLM_TARGET_DEVICE": "cpu"} if current_platform.is_cpu() else {})
    context = CheckContext(examine_machine(environ), environ, InstalledVllm(), arguments, starting=True)
    return run_checks(context)


def arguments_of(engine_args: Any) -> ServeArguments:
    """Reads EngineArgs as the flags that would give them."""
    words, unknown = [f"--model={engine_args.model}"], dict[str, Any]()
    for name, value in _given(engine_args):
        flag = name.replace("_", "-")
        if dataclasses.is_dataclass(value) or inspect.isroutine(value) or isinstance(value, partial):
            unknown[name] = ""  # The checks take this for JSON that they cannot read.
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words.append(f"--{flag}={_text(value)}")
    return dataclasses.replace(parse_arguments(words), unrecognised=(), **unknown)


def _given(engine_args: Any) -> Iterator[tuple[str, object]]:
    """The arguments that the checks read, where they are not the default."""
    read = {field.name for field in dataclasses.fields(ServeArguments)} - {"model"}
    for field in dataclasses.fields(engine_args):
        if field.name in read and (value := getattr(engine_args, field.name)) not in (None, {}):
            factory = field.default_factory
            if value != (field.default if factory is dataclasses.MISSING else factory()):
                yield field.name, value


def _text(value: object) -> str:
    if isinstance(value, dict):
        return json.dumps(value, default=str)
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return value.name if isinstance(value, Enum) else str(value).removeprefix("torch.")
