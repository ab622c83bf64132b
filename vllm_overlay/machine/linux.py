"""What procfs, sysfs and the cgroups say. `root` is / everywhere but in tests."""

import os
import platform
import re
from dataclasses import replace
from pathlib import Path

from vllm_overlay.machine.model import Gpu, GpuProcess, Host

_NO_LIMIT = 1 << 60


def read_text(path: Path) -> str | None:
    try:
        with path.open(errors="replace") as file:
            return file.read(1 << 16).strip()
    except OSError:
        return None


def read_host(root: Path) -> Host:
    meminfo = read_text(root / "proc/meminfo")
    release = read_text(root / "proc/sys/kernel/osrelease")
    preload = re.sub("#.*", "", read_text(root / "etc/ld.so.preload") or "")
    return Host(
        architecture=platform.machine() or None,
        boot_id=read_text(root / "proc/sys/kernel/random/boot_id"),
        virtual_machine=_virtual_machine(root),
        wsl=os.path.exists(root / "dev/dxg") or "microsoft" in (release or "").lower(),  # noqa: PTH110
        memory_bytes=_kilobytes(meminfo, "MemTotal"),
        memory_limit_bytes=_memory_limit(root),
        page_cache_bytes=_file_cache(meminfo, "Cached"),
        shm_free_bytes=_free_bytes(root / "dev/shm"),
        preloaded=tuple(preload.replace(":", " ").split()),
    )


def complete_gpu(gpu: Gpu, root: Path) -> Gpu:
    """Adds what only the kernel knows of a GPU."""
    if gpu.processes:
        gpu = replace(gpu, processes=tuple(_complete_process(process, root) for process in gpu.processes))
    if gpu.memory_numa_node is not None:
        meminfo = read_text(root / f"sys/devices/system/node/node{gpu.memory_numa_node}/meminfo")
        gpu = replace(gpu, page_cache_bytes=_file_cache(meminfo, "FilePages"))
    device = root / f"sys/bus/pci/devices/{gpu.pci_bus_id}"
    if gpu.pci_bus_id is None or not os.path.isdir(device):  # noqa: PTH112
        return gpu
    node = read_text(device / "numa_node") or ""
    grouped = os.path.lexists(device / "iommu_group")
    return replace(
        gpu,
        cpu_numa_node=int(node) if node.isdecimal() else None,
        iommu=read_text(device / "iommu_group/type") if grouped else "none",
    )


def kernel_module_version(root: Path) -> str | None:
    text = read_text(root / "proc/driver/nvidia/version") or ""
    match = re.search(r"NVRM version:.*?\s(\d{3}\.\d+(?:\.\d+)?)\s", text)
    return match[1] if match else None


def _complete_process(process: GpuProcess, root: Path) -> GpuProcess:
    """NVML may give the host's PIDs to a container, so only a name that is vLLM's marks an orphan."""
    status = read_text(root / f"proc/{process.pid}/status") or ""
    name, parent = (re.search(rf"^{field}:\s*(.+)", status, re.MULTILINE) for field in ("Name", "PPid"))
    if not name or not parent:
        return process
    adopter = read_text(root / f"proc/{parent[1]}/comm") in ("systemd", "init")
    return replace(process, name=name[1], orphan=name[1].startswith("VLLM::") and adopter)


def _virtual_machine(root: Path) -> bool | None:
    """Only x86 has the CPU flag."""
    flags = re.search(r"^flags\s*:(.*)", read_text(root / "proc/cpuinfo") or "", re.MULTILINE)
    if flags:
        return "hypervisor" in flags[1].split()
    names = " ".join(
        read_text(root / "sys/class/dmi/id" / name) or "" for name in ("sys_vendor", "product_name")
    )
    return True if re.search("QEMU|KVM|VMware|Xen|Virtual Machine", names) else None


def _kilobytes(meminfo: str | None, field: str) -> int | None:
    match = re.search(rf"\b{field}:\s*(\d+) kB", meminfo or "")
    return int(match[1]) * 1024 if match else None


def _file_cache(meminfo: str | None, field: str) -> int | None:
    """The kernel counts shared memory as cache, but cannot drop it."""
    cached = _kilobytes(meminfo, field)
    return None if cached is None else max(0, cached - (_kilobytes(meminfo, "Shmem") or 0))


def _memory_limit(root: Path) -> int | None:
    texts = []
    for line in (read_text(root / "proc/self/cgroup") or "").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            texts += [read_text(root / "sys/fs/cgroup" / mount / path / name) for path in (own, *own.parents)]
    limits = [int(text) for text in texts if text and text.isdecimal()]
    return min((limit for limit in limits if limit < _NO_LIMIT), default=None)


def _free_bytes(path: Path) -> int | None:
    try:
        usage = os.statvfs(path)
    except OSError:
        return None
    # A tmpfs without a size limit reports no blocks at all.
    return usage.f_bavail * usage.f_frsize if usage.f_blocks else None
