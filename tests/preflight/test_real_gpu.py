import csv
import json
import subprocess
import sys

import pytest

from vllm_overlay.machine.as_json import to_json
from vllm_overlay.machine.pasted.report import parse

pytestmark = pytest.mark.gpu

QUERY = "index,name,uuid,pci.bus_id,driver_version,compute_cap,memory.total,memory.used,pcie.link.width.max"


def nvidia_smi(*words):
    return subprocess.run(["nvidia-smi", *words], capture_output=True, text=True, timeout=60)


@pytest.fixture(scope="module")
def report():
    result = subprocess.run(
        [sys.executable, "-m", "vllm_overlay", "doctor", "--json"], stdout=subprocess.PIPE
    )
    print(result.stdout.decode())
    return json.loads(result.stdout)


def test_doctor_finds_nothing_fatal_and_no_check_breaks(report):
    assert [f for f in report["findings"] if f["severity"] == "error" or f["id"] == "check-failed"] == []


def test_the_gpus_are_those_of_nvidia_smi(report):
    listing = nvidia_smi(f"--query-gpu={QUERY}", "--format=csv,noheader,nounits").stdout
    rows = list(csv.reader(listing.splitlines(), skipinitialspace=True))
    assert rows
    for row, gpu in zip(rows, report["machine"]["gpus"], strict=True):
        index, name, uuid, address, driver, capability, total, used, width = row
        assert (gpu["index"], gpu["name"], gpu["uuid"]) == (int(index), name, uuid)
        assert gpu["pci_bus_id"].lstrip("0") == address.lower().lstrip("0")
        assert report["machine"]["driver_version"] == driver
        assert "{}.{}".format(*gpu["compute_capability"]) == capability
        assert gpu["pcie_max_width"] == (int(width) or None if width.isdecimal() else None)
        if total.isdecimal():  # A GB10 has no memory of its own.
            assert gpu["memory_bytes"] / 2**20 == pytest.approx(int(total), abs=1)
            assert gpu["used_bytes"] / 2**20 == pytest.approx(int(used), abs=64)


def test_the_wiring_is_that_of_nvidia_smi(report):
    outputs = [nvidia_smi("topo", "-m")]
    if outputs[0].returncode:
        pytest.skip(f"nvidia-smi cannot draw this machine: {outputs[0].stdout.strip()}")
    if len(report["machine"]["gpus"]) > 1:
        outputs.append(nvidia_smi("topo", "-p2p", "r"))
    pasted = json.loads(
        json.dumps(to_json(parse(("nvidia-smi", o.stdout.encode()) for o in outputs).machine))
    )
    for key in ("links", "nvlink_islands", "nvlink_full_mesh", "p2p_all_pairs"):
        assert report["machine"][key] == pasted[key], key
    assert [gpu["memory_numa_node"] for gpu in report["machine"]["gpus"]] == [
        gpu["memory_numa_node"] for gpu in pasted["gpus"]
    ]


def test_the_status_table_reads_as_the_live_machine(report):
    pasted = parse([("nvidia-smi", nvidia_smi().stdout.encode())]).machine
    assert pasted.driver_version == report["machine"]["driver_version"]
    for seen, gpu in zip(pasted.gpus, report["machine"]["gpus"], strict=True):
        assert seen.name in (None, gpu["name"])
        assert (seen.memory_bytes or 0) == pytest.approx(gpu["memory_bytes"] or 0, abs=2**20)


def test_no_cuda_context_is_made():
    code = """
import ctypes
from vllm_overlay.cli.main import main
main(["doctor"])
count = ctypes.c_int()
print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)))
"""
    not_initialized = "3"
    output = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout
    assert output.splitlines()[-1] == not_initialized
