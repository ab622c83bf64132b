"""Serves one seeded MiniMax-M2 with the overlay and with stock vLLM, and prints what differs as JSON.

usage: python -m benchmarks.serve [--layers N] > benchmarks/results/serve.json
"""

import argparse
import contextlib
import datetime
import json
import sys
import tempfile
from pathlib import Path

import torch

from tests.serving import checkpoints, fleet, observe
from vllm_overlay.bench.all_reduce import describe_machine

RANKS, REQUESTS = (2, 8), (1, 4)


def measure(folder: Path, layers: int, report: dict) -> None:
    plain, packed = checkpoints.save(folder, layers, "cuda")
    torch.cuda.empty_cache()
    members = {"tp1": fleet.Member(plain, 1)}
    for ranks in RANKS:
        members[f"tp{ranks}"] = fleet.Member(plain, ranks)
        members[f"tp{ranks}-stock"] = fleet.Member(plain, ranks, stock=True)
    members["tp8-int4"] = fleet.Member(packed, 8, False, observe.CASE_1_FLAGS, observe.CASE_1_VARIABLES)
    with fleet.start(members, folder) as servers:
        for name, server in servers.items():
            with noting_failure(report, name):
                server.wait_until_ready()
        for ranks in RANKS:
            sides = {"overlay": servers[f"tp{ranks}"], "stock": servers[f"tp{ranks}-stock"]}
            with noting_failure(report, f"tp{ranks}"):
                for requests in REQUESTS:
                    speeds = {
                        f"{side}_tokens_per_s": round(observe.decode_tokens_a_second(server, requests), 1)
                        for side, server in sides.items()
                    }
                    report["rows"].append({"ranks": ranks, "requests": requests, **speeds})
                waits = {
                    f"{side}_s": round(observe.seconds_to_first_token(s), 4) for side, s in sides.items()
                }
                report["first_token"].append({"ranks": ranks, **waits})
        # The profiler slows a process for good, so it comes last.
        for name in list(members)[1:]:
            with noting_failure(report, name):
                seen = report["servers"][name] = {"plan": observe.plan_lines(servers[name])}
                seen["nccl_transports"] = fleet.nccl_transports(folder, name)
                seen["log_probability_error"] = observe.log_probability_errors(servers[name], servers["tp1"])
                seen["calls_a_step"] = observe.collectives_in_a_decode_step(servers[name])
        with noting_failure(report, "tp8-int4"):
            report["servers"]["tp8-int4"]["chat_tokens"] = observe.chat_tokens(servers["tp8-int4"])


@contextlib.contextmanager
def noting_failure(report: dict, name: str):
    """One server's failure should not cost the others' figures."""
    try:
        yield
    except (AssertionError, OSError, KeyError) as error:
        report["failures"].append(f"{name}: {error!r}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layers", type=int, default=20, help="each takes 1.7 GB of GPU memory (default: 20)"
    )
    layers = parser.parse_args().layers
    report = {
        "date": datetime.date.today().isoformat(),
        "machine": describe_machine(),
        "shared_gpu": torch.cuda.device_count() < max(RANKS),
        "layers": layers,
        "rows": [],
        "first_token": [],
        "servers": {},
        "failures": [],
    }
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            measure(Path(folder), layers, report)
    finally:
        print(json.dumps(report, indent=2))
    return bool(report["failures"])


if __name__ == "__main__":
    sys.exit(main())
