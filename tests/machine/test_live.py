import subprocess
import sys
from dataclasses import replace

import pynvml
import pytest

from tests.support.fake_nvml import GIB, FakeNvml, make_machine, with_gpu
from vllm_overlay.machine.live import read_machine
from vllm_overlay.machine.model import GpuProcess, Host

ISLANDS = make_machine(8, islands=[range(4), range(4, 8)], p2p=True)
SWITCHED = make_machine(8, islands=[range(8)], nvswitch=True, fabric="ready")


@pytest.fixture
def read(monkeypatch, tmp_path):
    def read(machine, files=None, **options):
        FakeNvml(machine, **options).install(monkeypatch.setattr)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return read_machine(tmp_path)

    return read


@pytest.mark.parametrize(
    "machine",
    [
        make_machine(1, memory_numa_node=1),
        make_machine(8, link="NODE", name="NVIDIA GeForce RTX 3090"),
        make_machine(4, islands=[(0, 2), (1, 3)], link="SYS"),
        make_machine(2, fabric="failed", compute_mode="exclusive", pcie_width=4),
        with_gpu(make_machine(2), 1, mig_uuids=("MIG-a", "MIG-b"), processes=(GpuProcess(77, GIB),)),
        ISLANDS,
        SWITCHED,
    ],
)
def test_nvml_gives_back_the_machine(read, machine):
    assert replace(read(machine), host=Host()) == machine


def test_nvswitch_is_found_link_by_link_too(read):
    seen = read(SWITCHED, errors={"nvmlDeviceGetFieldValues": pynvml.NVML_ERROR_NOT_SUPPORTED})
    assert seen.links == SWITCHED.links
    assert seen.nvlink_full_mesh


def test_a_switch_does_not_join_gpus_that_the_driver_keeps_apart(read):
    assert read(make_machine(4, islands=[(0, 1), (2, 3)], nvswitch=True)).nvlink_islands == ((0, 1), (2, 3))


def test_islands_are_found_where_a_hypervisor_hides_the_far_ends(read):
    assert read(ISLANDS, hide_far_ends=True).links == ISLANDS.links


def test_what_nvml_refuses_is_unknown(read):
    refused = ("nvmlDeviceGetP2PStatus", "nvmlDeviceGetTopologyCommonAncestor", "nvmlDeviceGetMemoryInfo_v2")
    seen = read(make_machine(2), errors=dict.fromkeys(refused, pynvml.NVML_ERROR_NO_PERMISSION))
    assert (seen.p2p_all_pairs, seen.nvlink_full_mesh, seen.nvlink_islands) == (None, None, None)
    assert seen.gpus[0].memory_bytes is None


def test_a_lost_gpu_keeps_its_place(read):
    seen = read(make_machine(2), errors={"nvmlDeviceGetHandleByIndex_v2": pynvml.NVML_ERROR_GPU_IS_LOST})
    assert [gpu.index for gpu in seen.gpus] == [0, 1]
    assert "GPU 1: GPU is lost" in seen.nvml_error


def test_without_nvml_the_kernel_module_gives_the_version(read):
    version = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release Build"
    mismatch = {"nvmlInitWithFlags": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}
    seen = read(ISLANDS, {"proc/driver/nvidia/version": version}, errors=mismatch)
    assert (seen.gpus, seen.driver_version) == ((), "580.65.06")
    assert "mismatch" in seen.nvml_error


def test_procfs_sysfs_and_cgroups(read):
    processes = (GpuProcess(70, GIB), GpuProcess(71, GIB))
    files = {
        "proc/driver/nvidia/params": 'EnableMSI: 1\nRegistryDwords: "ForceP2P=0x11"\n',
        "proc/cpuinfo": "processor : 0\nflags\t\t: fpu hypervisor\n",
        "proc/meminfo": "MemTotal: 4096 kB\nSwapCached: 7 kB\nCached: 30 kB\nShmem: 10 kB\n",
        "proc/self/cgroup": "0::/pod/box\n",
        "proc/1/comm": "systemd\n",
        "proc/70/status": "Name:\tVLLM::Worker_TP\nPPid:\t1\n",
        "proc/71/status": "Name:\tVLLM::Worker_TP\nPPid:\t69\n",
        "sys/fs/cgroup/pod/memory.max": "2048\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/bus/pci/devices/0000:01:00.0/numa_node": "3\n",
        "sys/bus/pci/devices/0000:01:00.0/iommu_group/type": "DMA-FQ\n",
        "sys/bus/pci/devices/0000:02:00.0/numa_node": "-1\n",
        "sys/devices/system/node/node4/meminfo": "Node 4 FilePages: 900 kB\nNode 4 Shmem: 100 kB\n",
        "etc/ld.so.preload": "/usr/local/vgpu/libvgpu.so # shares the GPU\n",
        "etc/nccl.conf": "# NCCL_DEBUG=INFO\nNCCL_P2P_LEVEL=SYS\n",
        "dev/dxg": "",
    }
    seen = read(with_gpu(make_machine(3), 0, memory_numa_node=4, processes=processes), files)
    assert [(gpu.iommu, gpu.cpu_numa_node) for gpu in seen.gpus] == [
        ("DMA-FQ", 3),
        ("none", None),
        (None, None),
    ]
    assert seen.gpus[0].page_cache_bytes == 800 * 1024
    assert [process.orphan for process in seen.gpus[0].processes] == [True, False]
    assert seen.p2p_forced
    assert replace(seen.host, architecture=None, interfaces=None) == Host(
        virtual_machine=True,
        wsl=True,
        memory_bytes=4096 * 1024,
        memory_limit_bytes=2048,
        page_cache_bytes=20 * 1024,
        preloaded=("/usr/local/vgpu/libvgpu.so",),
        nccl_configured=("NCCL_P2P_LEVEL",),
    )


@pytest.mark.parametrize(
    ("ancestors", "orphan"),
    [
        ({9: "VLLM::EngineCor", 1: "systemd"}, True),
        ({9: "VLLM::EngineCor", 1: "sleep"}, True),
        ({1: "bash"}, True),
        ({9: "VLLM::EngineCor", 8: "vllm", 1: "bash"}, False),
        ({9: "VLLM::EngineCor", 1: "vllm"}, False),
        ({9: "my-program", 1: "systemd"}, False),
    ],
)
def test_a_worker_whose_server_has_died_is_an_orphan(read, ancestors, orphan):
    names = {70: "VLLM::Worker_TP", **ancestors}
    files = {f"proc/{pid}/comm": name for pid, name in names.items()}
    for (pid, name), parent in zip(names.items(), [*ancestors, 0], strict=True):
        files[f"proc/{pid}/status"] = f"Name:\t{name}\nPPid:\t{parent}\n"
    seen = read(make_machine(1, processes=(GpuProcess(70, GIB),)), files)
    assert seen.gpus[0].processes[0].orphan is orphan


def test_the_real_machine_is_read_without_torch():
    code = (
        "import sys; from vllm_overlay.machine.live import read_machine;"
        "assert read_machine().host.memory_bytes; assert not {'torch', 'vllm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
