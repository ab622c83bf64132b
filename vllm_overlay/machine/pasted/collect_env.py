"""Finds the facts that vLLM's `collect_env` prints, in any of its layouts, and `nvidia-smi -L`'s."""

import re
from dataclasses import replace

from vllm_overlay.errors import OverlayError
from vllm_overlay.machine.gpu_names import compute_capability
from vllm_overlay.machine.model import MAX_GPUS, Gpu, Host, Machine
from vllm_overlay.machine.pasted.text import find_all

# A name ends with its line or, where the lines were joined, at whatever comes next.
_GPU_OR_MIG = re.compile(
    r"GPU (?P<index>[0-9]{1,3}) ?:[ \t]++"
    r"(?P<name>(?:NVIDIA|Tesla|Quadro|GeForce|GRID|TITAN|[AHL]\d{2,3}\b)[\w \t.+/-]{0,80}?)[ \t]*+"
    r"(?:\(UUID: (?P<uuid>GPU-[0-9a-f-]{36})\)|(?=[\n(|\",;]|\Z|GPU \d+ ?:|MIG \d|Nvidia driver))"
    r"|MIG \d[\w.+]{1,20}\s++Device\s++\d++:(?: \(UUID: (?P<mig>MIG-[0-9a-f-]{36})\))?"
)
_VERSION = r"([0-9]{3}\.[0-9]{1,3}(?:\.[0-9]{1,3})?)\b"
_DRIVERS = (
    re.compile(rf"Nvidia driver version\s*+:\s*+{_VERSION}"),
    re.compile(rf"(?:Driver|KMD) Version\s*+:\s*+{_VERSION}"),
    re.compile(rf"NVRM version:[^\n]{{0,80}}?\s{_VERSION}"),
)
_PLATFORM = re.compile(r"Python platform\s*+:\s*+(Linux-\S{1,200})")
# lscpu's line, or the CPU flag beside its usual neighbour.
_HYPERVISOR = re.compile(r"ypervisor(?:[ -](?:vendor|Anbieter)\s*+:| lahf_lm\b)")
_HEADING = re.compile(r"(?:GPU models and configuration|vLLM Build Flags)\s*+:")


def read_facts(text: str) -> list[Machine]:
    """One Machine for each list of GPUs, each driver version and each platform in the text."""
    machines = [Machine(gpus) for gpus in _gpu_lists(text)]
    versions = next(filter(None, (pattern.findall(text) for pattern in _DRIVERS)), [])
    machines += [Machine(driver_version=version) for version in dict.fromkeys(versions)]
    for platform in dict.fromkeys(_PLATFORM.findall(text)):
        architecture = next((name for name in ("x86_64", "aarch64") if name in platform), None)
        machines.append(Machine(host=Host(architecture=architecture, wsl="microsoft" in platform.lower())))
    if _HYPERVISOR.search(text):
        machines.append(Machine(host=Host(virtual_machine=True)))
    # One that could collect nothing is a report all the same, of a machine that is unknown.
    return machines or ([Machine()] if _HEADING.search(text) else [])


def _gpu_lists(text: str) -> list[tuple[Gpu, ...]]:
    lists: list[list[Gpu]] = []
    for match in find_all(_GPU_OR_MIG, text):
        if match["index"] is None:
            if lists and match["mig"]:
                gpu = lists[-1][-1]
                lists[-1][-1] = replace(gpu, mig_uuids=(*(gpu.mig_uuids or ())[:MAX_GPUS], match["mig"]))
            continue
        index, name = int(match["index"]), " ".join(match["name"].split())
        gpu = Gpu(index, name, match["uuid"], compute_capability(name))
        if index == 0:
            lists.append([gpu])
        elif lists and index == len(lists[-1]):
            if index >= MAX_GPUS:
                raise OverlayError(f"it lists more than {MAX_GPUS} GPUs, which is the most that is read.")
            lists[-1].append(gpu)
    # A log may name GPU 0 again, by itself.
    longest = max(lists, key=len, default=[])
    whole = (tuple(gpus) for gpus in lists if len(gpus) > 1 or len(longest) == 1 or gpus[0] != longest[0])
    return list(dict.fromkeys(whole))
