"""Finds out whether NVLink multicast works, by binding memory of every rank to one multicast object.

A GPU advertises multicast even where the fabric manager is down or a hypervisor withholds the switch.
"""

import os
from typing import Any

import torch
from cuda.bindings import driver, runtime

from vllm_overlay.comm.device import architecture
from vllm_overlay.comm.flashinfer_backend import VotingBackend
from vllm_overlay.comm.vote import SetUp
from vllm_overlay.kernels.status import checked

_FIRST_ARCHITECTURE = 90
_PAGE = 2 << 20
_ADVERTISED = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_FABRIC = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
_MINIMUM = driver.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_MINIMUM


def multicast_works(gpu: torch.device, one_host: bool, set_up: SetUp) -> bool:
    """Run it through Vote.set_up. False means that some GPU does not even advertise it. Nothing is kept."""
    with set_up.step("ask its GPU about multicast"):
        if min(set_up.gather(architecture(gpu))) < _FIRST_ARCHITECTURE:
            return False
        checked(runtime.cudaSetDevice, gpu.index)  # torch may not have made a context yet.
        device = checked(driver.cuDeviceGet, gpu.index)
        advertised = set_up.gather(checked(driver.cuDeviceGetAttribute, _ADVERTISED, device))
    if not all(advertised):
        return False
    wanted = driver.CUmulticastObjectProp()
    wanted.numDevices, wanted.size = set_up.size, _PAGE
    wanted.handleTypes = _DESCRIPTOR if one_host else _FABRIC
    with set_up.step("allocate memory for multicast"):
        wanted.size = max(_PAGE, *set_up.gather(checked(driver.cuMulticastGetGranularity, wanted, _MINIMUM)))
        memory = checked(driver.cuMemCreate, wanted.size, _on_gpu(gpu.index, wanted.handleTypes), 0)
        set_up.owned.callback(checked, driver.cuMemRelease, memory)
    team = _share_object(set_up, wanted, one_host)
    # A bind blocks until every GPU has been added, so the vote comes between the two.
    with set_up.step("join a multicast object"):
        checked(driver.cuMulticastAddDevice, team, device)
    with set_up.step("bind memory for multicast"):
        checked(driver.cuMulticastBindMem, team, 0, memory, 0, wanted.size, 0)
        set_up.borrowed.callback(checked, driver.cuMulticastUnbind, team, device, 0, wanted.size)
    set_up.close()
    return True


def _on_gpu(ordinal: int, handle_type: int) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    properties.requestedHandleTypes = driver.CUmemAllocationHandleType(handle_type)
    return properties


def _share_object(set_up: SetUp, wanted: Any, one_host: bool) -> Any:
    kind = _DESCRIPTOR if one_host else _FABRIC
    team = exported = None
    with set_up.step("make a multicast object"):
        if set_up.rank == 0:
            team = checked(driver.cuMulticastCreate, wanted)
            set_up.owned.callback(checked, driver.cuMemRelease, team)
            handle = checked(driver.cuMemExportToShareableHandle, team, kind, 0)
            exported = int(handle) if one_host else handle.data
            if one_host:
                set_up.owned.callback(os.close, exported)
    with set_up.step("open the multicast object"):
        exported = _pass_descriptor(set_up, exported) if one_host else set_up.gather(exported)[0]
        if set_up.rank != 0:
            team = checked(driver.cuMemImportFromShareableHandle, exported, kind)
            set_up.borrowed.callback(checked, driver.cuMemRelease, team)
    return team


def _pass_descriptor(set_up: SetUp, descriptor: int | None) -> int:
    from flashinfer.comm.fd_exchange import broadcast_fd

    received: int = broadcast_fd(VotingBackend(set_up), descriptor, 0)
    if set_up.rank != 0:
        set_up.owned.callback(os.close, received)
    return received
