"""vllm-overlay bench"""

import argparse
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from vllm_overlay.bench import earlier_report, plot, serving_plot, serving_tables, tables
from vllm_overlay.bench.sides import SIDES
from vllm_overlay.bench.trial import PROMPTS, Selection
from vllm_overlay.bench.workloads import WORKLOADS
from vllm_overlay.cli.launch.command import serve_command
from vllm_overlay.errors import OverlayError
from vllm_overlay.patching.installation import Installation
from vllm_overlay.plan.decide import MAX_RANKS
from vllm_overlay.settings import read_settings
from vllm_overlay.utils.sizes import KIB, MIB, size_text

_SIZES = (16, 6 * KIB, 24 * KIB, 40 * KIB, 96 * KIB, 320 * KIB, 384 * KIB, 3 * MIB, 24 * MIB, 256 * MIB)
_LARGEST = 256 * MIB
_FOR_SERVERS = (
    "workloads",
    "sides",
    "layers",
    "prompts",
    "requests",
    "together",
    "timeout",
    "logs",
    "extend",
)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def main(argv: list[str]) -> int:
    arguments, words = _parse(argv)
    # Servers and MPS run in sessions of their own, and only this process can end them.
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit)
    if arguments.serve:
        return _time_servers(arguments, words)

    from vllm_overlay.bench import all_reduce  # torch takes seconds to import

    progress = partial(print, file=sys.stderr)
    report = all_reduce.benchmark(arguments.ranks, arguments.sizes, arguments.island_size, progress)
    _write(arguments, report, tables.show, plot.draw)
    return 0


def _time_servers(arguments: argparse.Namespace, words: list[str]) -> int:
    from vllm_overlay.bench import all_reduce, dummy_servers, own_servers, serving, serving_report

    read_settings()  # A bad value is refused now, and not by every server.
    given = {name: getattr(arguments, name) for name in ("workloads", "sides", "ranks", "layers")}
    for name in ("prompts", "requests"):
        given[name] = getattr(arguments, name) and sorted(set(getattr(arguments, name)))
    selection = Selection(**{name: value for name, value in given.items() if value is not None})
    servers: serving.Servers
    if words:
        checked = own_servers.checked_arguments(words)
        command = serve_command(Installation.find(), words)
        servers = own_servers.OwnServers(selection, checked, command.words, command.environment)
    else:
        servers = dummy_servers.DummyServers.here(selection)
    servers.timeout = arguments.timeout or servers.timeout
    run = all_reduce.describe_run([trial.case.ranks for trial in servers.trials])
    earlier = arguments.extend and earlier_report.read(arguments.extend, run | serving_report.report(servers))
    started = time.monotonic()

    def progress(text: str) -> None:
        sys.stderr.write(f"{time.monotonic() - started:4.0f} s  {text}\n")

    stop: BaseException | None = None
    try:
        serving.Benchmark(servers, progress, arguments.logs).run(arguments.together is not False)
    except (KeyboardInterrupt, SystemExit) as error:
        stop = error  # What was measured is still printed.
    report = run | serving_report.report(servers)
    whole = earlier_report.extended(earlier, report, servers.trials) if earlier else report
    _write(arguments, whole, serving_tables.show, serving_plot.draw)
    if stop:
        raise stop
    return 1 if report["failures"] else 0


def _exit(number: int, _frame: object) -> None:
    for each in _STOP_SIGNALS:  # `timeout` sends its signal twice, which would cut the clean-up short.
        signal.signal(each, lambda *_: None)
    sys.exit(128 + number)


def _write(
    arguments: argparse.Namespace,
    report: dict[str, Any],
    show: Callable[[dict[str, Any]], None],
    draw: Callable[[dict[str, Any]], str],
) -> None:
    if arguments.json:
        print(json.dumps(report, indent=2), flush=True)
    else:
        show(report)
    if arguments.plot:
        try:
            arguments.plot.write_text(draw(report), encoding="utf-8")
        except OSError as error:
            raise OverlayError(
                f"cannot write {arguments.plot}: {error.strerror}. Choose another --plot."
            ) from None


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns our arguments, and the words for `vllm serve`."""
    parser = _parser()
    arguments, words = parser.parse_known_args(argv)
    words = [word for word in words if word != "--"]
    if not arguments.serve:
        if words:
            parser.error(f"unrecognized arguments: {' '.join(words)}. A model needs --serve.")
        if any(getattr(arguments, name) is not None for name in _FOR_SERVERS):
            parser.error(f"--{', --'.join(_FOR_SERVERS[:-1])} and --{_FOR_SERVERS[-1]} need --serve")
    elif arguments.island_size or arguments.sizes is not _SIZES:
        parser.error("--sizes and --island-size do not go with --serve")
    elif words and (arguments.workloads or arguments.ranks or arguments.layers):
        parser.error(f"--workloads, --ranks and --layers do not go with {words[0]}: a model or a vLLM flag")
    elif set(arguments.ranks or ()) - {2, 4, 8}:
        parser.error("with --serve, --ranks must be 2, 4 or 8, which divide the models' heads")
    return arguments, words


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-overlay bench",
        usage="%(prog)s [OPTION ...] [--serve [MODEL [vLLM's flags]]]",
        description="Time our collectives beside NCCL's shared-memory transport: bf16, in CUDA graphs. "
        "Ranks share GPUs when there are too few.",
    )
    parser.add_argument(
        "--ranks",
        nargs="+",
        type=int,
        choices=range(2, MAX_RANKS + 1),
        metavar="N",
        help="2 to 8 (default: those of 2, 4 and 8 that have a GPU each; on one GPU, all three)",
    )
    parser.add_argument(
        "--sizes", nargs="+", type=_size, default=_SIZES, metavar="SIZE", help="such as 16 or 6KiB"
    )
    parser.add_argument(
        "--island-size",
        type=int,
        choices=range(2, MAX_RANKS + 1),
        metavar="N",
        help="also try mailboxes in peer memory, among each N neighbouring ranks; "
        "only where `vllm-overlay doctor` finds peer access safe",
    )
    parser.add_argument("--plot", type=_new_file, metavar="FILE.svg", help="also draw the speed-ups")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    serve = parser.add_argument_group("whole servers").add_argument
    serve(
        "--serve",
        action="store_true",
        help="time vllm serve beside stock vLLM's instead: the workloads, or MODEL with its flags",
    )
    for flag, names in (("--workloads", WORKLOADS), ("--sides", SIDES)):
        serve(flag, nargs="+", choices=names, metavar="NAME", help=f"of {', '.join(names)} (default: all)")
    serve("--layers", type=_count(64), metavar="N", help="of every workload (default: 16 to 32)")
    serve(
        "--prompts",
        nargs="*",
        type=_count(1_000_000),
        metavar="TOKENS",
        help=f"time the first token of these, if any (default: {' '.join(map(str, PROMPTS))})",
    )
    serve(
        "--requests",
        nargs="*",
        type=_count(256),
        metavar="N",
        help="time decoding with this many for each replica, if any (default: mostly 1 32)",
    )
    serve(
        "--together",
        action=argparse.BooleanOptionalAction,
        help="start as many of the workloads' servers at once as fit (default: yes)",
    )
    serve(
        "--timeout",
        type=_count(86400),
        metavar="SECONDS",
        help="give up on a server that takes longer to start or answer (default: 600; for MODEL, 1800)",
    )
    serve("--logs", type=_folder, metavar="FOLDER", help="keep each server's log here")
    serve(
        "--extend", type=Path, metavar="FILE.json", help="also report the other workloads of this earlier run"
    )
    return parser


def _count(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return count


def _folder(text: str) -> Path:
    if not Path(text).is_dir() or not os.access(text, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} must be a folder that you can write to")
    return Path(text)


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() != ".svg" or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .svg, in a folder that you can write to")
    return path


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,10}) ?(?:([km])i?)?b?", text.strip().lower())
    size = int(match[1]) << {None: 0, "k": 10, "m": 20}[match[2]] if match else 0
    if not 2 <= size <= _LARGEST or size % 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not an even size from 2 B to {size_text(_LARGEST)}")
    return size
