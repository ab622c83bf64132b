import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_overlay.machine.as_json import to_json
from vllm_overlay.machine.live import read_machine
from vllm_overlay.machine.pasted.report import parse
from vllm_overlay.machine.visible import VARIABLE, visible_positions

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]

QUERY = "index,name,uuid,pci.bus_id,driver_version,compute_cap,memory.total,memory.used,pcie.link.width.max"


def nvidia_smi(*words):
    return subprocess.run(["nvidia-smi", *words], capture_output=True, text=True, timeout=60)


def doctor():
    command = [sys.executable, "-m", "vllm_overlay", "doctor", "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    print(output)
    return json.loads(output)


@pytest.fixture(scope="module")
def report():
    """Taken once the servers of earlier tests have given their memory back."""
    before = None
    while before != (before := nvidia_smi("--query-gpu=memory.used", "--format=csv").stdout):
        time.sleep(1)
    return doctor()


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


COUNT_GPUS = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def test_lists_of_gpus_are_read_as_cuda_reads_them():
    machine = read_machine()
    uuid = machine.gpus[0].uuid
    lists = ["", "-1", " 0", "00", "0,", "0,0", "0,999", "999,0", '"0"', uuid[:12], uuid.upper()]

    def count(value):
        environ = os.environ | {VARIABLE: value}
        return int(subprocess.check_output([sys.executable, "-S", "-c", COUNT_GPUS], env=environ))

    with ThreadPoolExecutor(len(lists)) as pool:
        cudas = dict(zip(lists, pool.map(count, lists), strict=True))
    assert {value: len(visible_positions(machine, {VARIABLE: value})) for value in lists} == cudas


HOLD_2_GIB = """
import ctypes, sys
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
print(
    cuda.cuInit(0)
    or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(2 << 30)),
    flush=True,
)
sys.stdin.read()
"""


def test_memory_that_another_process_holds_is_reported():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_2_GIB], **pipes) as holder:
        assert holder.stdout.readline() == b"0\n"
        found = {finding["id"] for finding in doctor()["findings"]}
    # A container may not be shown its own processes.
    assert found & {"gpu-memory-in-use", "gpu-memory-unowned"}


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
