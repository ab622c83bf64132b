"""vllm-overlay bench"""

import argparse
import json
import re
import sys
from typing import Any

from rich.console import Console
from rich.table import Table

from vllm_overlay.plan.decide import MAX_RANKS
from vllm_overlay.plan.table import size_text

_SIZES = (16, 6 << 10, 24 << 10, 96 << 10, 384 << 10, 3 << 20, 24 << 20)
_LARGEST = 256 << 20


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-overlay bench",
        description="Time our all-reduce beside NCCL's shared-memory transport: bf16, in CUDA graphs. "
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
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    arguments = parser.parse_args(argv)

    from vllm_overlay.bench.all_reduce import benchmark  # torch takes seconds to import

    report = benchmark(arguments.ranks, arguments.sizes, lambda text: print(text, file=sys.stderr))
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    return 0


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,10}) ?(?:([km])i?)?b?", text.strip().lower())
    size = int(match[1]) << {None: 0, "k": 10, "m": 20}[match[2]] if match else 0
    if not 2 <= size <= _LARGEST or size % 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not an even size from 2 B to {size_text(_LARGEST)}")
    return size


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    table = Table("ranks", "size", "ours, µs", "NCCL, µs", "speed-up", "a server takes", box=None)
    for column in table.columns[:-1]:
        column.justify = "right"
    for row in report["rows"]:
        times = (
            f"{row['overlay_us']:.1f}",
            f"{row['nccl_us']:.1f}",
            f"{row['nccl_us'] / row['overlay_us']:.2f}",
        )
        table.add_row(
            str(row["ranks"]), size_text(row["bytes"]), *times, row["method"] if row["chosen"] else "NCCL"
        )
    console.print(table)
    for group in report["groups"]:
        where = "sharing a GPU" if group["shared_gpu"] else "on a GPU each"
        transports = " and ".join(group["nccl_transports"]) or "an unknown transport"
        console.print(f"{group['ranks']} ranks {where}; NCCL {group['nccl']} used {transports}.")
