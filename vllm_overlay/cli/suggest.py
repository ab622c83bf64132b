"""`vllm-overlay suggest`: choose the layout of a model on the cards at hand."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from vllm_overlay.cli.fit import MACHINE_USAGE, add_machine_arguments, read_command
from vllm_overlay.fit import unlike_cards
from vllm_overlay.fit.child import in_child
from vllm_overlay.fit.layouts.answer import Answer
from vllm_overlay.fit.layouts.commands import FORMS
from vllm_overlay.fit.layouts.report import as_json, as_text
from vllm_overlay.fit.layouts.scoring import AIMS
from vllm_overlay.fit.layouts.shapes import shapes
from vllm_overlay.fit.layouts.spec import SearchSpec
from vllm_overlay.fit.report import Refusal, printable
from vllm_overlay.fit.sizes import UnknownModel
from vllm_overlay.fit.sizing import absent_gpu
from vllm_overlay.settings import cache_folder

_SECONDS = 900


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-overlay suggest",
        usage=f"%(prog)s MODEL [vLLM's flags] {MACHINE_USAGE} [--for AIM] [--as FORM] [--json]",
        description="Weigh every layout of a model on these cards, and print the best as a command. MODEL is "
        "a folder or a hub name. Every other flag is one of `vllm serve`'s, and stays as you give it.",
        epilog="Exit status: 0 a layout was found; 1 nothing fits; 2 bad input.",
        allow_abbrev=False,
    )
    add_machine_arguments(parser)
    parser.add_argument("--for", dest="aim", choices=AIMS, default=AIMS[0], help="default: %(default)s")
    parser.add_argument("--as", dest="form", choices=FORMS, default="serve", help="default: %(default)s")
    return parser


def main(argv: list[str]) -> int:
    options, arguments, target = read_command(_parser(), argv)
    spec = SearchSpec(target, tuple(arguments), options.aim, cache_folder())
    spec.check()
    if not spec.pool:
        answer = Answer(refusal=unlike_cards.too_old(target.gpus))
    elif not any(shapes(len(spec.pool), spec.fixed, has_experts=True)):
        fix = target.context.arguments.flags_to_use_only(len(spec.pool)) or "Leave out the parallel sizes."
        answer = Answer(refusal=Refusal(f"these flags take more than the {len(spec.pool)} at hand.", fix))
    else:
        answer = _search(spec)
    print(
        json.dumps(as_json(spec, answer), indent=2) if options.json else as_text(spec, answer, options.form)
    )
    return 0 if answer.layouts else 1


def _search(spec: SearchSpec) -> Answer:
    # The child's own output goes nowhere, so it gets a copy of standard error for its progress.
    with tempfile.TemporaryDirectory() as scratch, os.fdopen(os.dup(2), "w", buffering=1) as progress:

        def say(text: str) -> None:
            print(printable(f"{text} ..."), file=progress)

        def search() -> Answer:
            target = spec.target
            say("Importing vLLM")
            first = target.context.machine.gpus[spec.pool[0]]
            absent_gpu.enter(first, target.context.environ, Path(scratch), target.here)
            from vllm_overlay.fit.sizing import suggest

            return suggest.answer(spec, Path(scratch), say, _SECONDS)

        try:
            return in_child(search, _SECONDS)
        except UnknownModel as error:
            return Answer(notes=(str(error),))
