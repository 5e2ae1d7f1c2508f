"""The GPUs that this process may use, from the driver's management library. That does not start CUDA."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from ..model.gpu import Arch
from ..model.words import Version


class Gpus(NamedTuple):
    archs: tuple[Arch, ...] = ()
    driver: Version | None = None  # the newest CUDA that it supports


class Device(NamedTuple):
    uuid: str
    arch: Arch


def find_gpus() -> Gpus:
    return usable_gpus(*ask_driver())


def usable_gpus(devices: list[Device], driver: Version | None) -> Gpus:
    """The answer holds only for now, since a script may set CUDA_VISIBLE_DEVICES until it starts CUDA."""
    archs = _ask_running_cuda() or {device.arch for device in visible(devices, os.environ)}
    return Gpus(tuple(sorted(archs)), driver)


def visible(devices: list[Device], variables: Mapping[str, str]) -> list[Device]:
    """Return the devices that CUDA_VISIBLE_DEVICES leaves or, where it is ambiguous, all that it might leave."""
    listed = variables.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return devices
    chosen: list[Device] = []
    for entry in (entry.strip() for entry in listed.split(",")):
        if entry.startswith("MIG-"):
            return devices
        if entry.startswith("GPU-"):
            chosen += [device for device in devices if device.uuid.startswith(entry)]
        elif not (entry.isascii() and entry.isdigit() and int(entry) < len(devices)):
            break  # CUDA too stops at the first invalid entry.
        elif variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            chosen.append(devices[int(entry)])
        else:
            return devices  # CUDA numbers them fastest first, in an order that only it knows
    return chosen


def _ask_running_cuda() -> set[Arch]:
    """Once the training script has started CUDA, torch knows exactly."""
    cuda = sys.modules.get("torch.cuda")
    if not cuda or not cuda.is_initialized():
        return set()
    return {Arch(*cuda.get_device_capability(number)) for number in range(cuda.device_count())}


def ask_driver() -> tuple[list[Device], Version | None]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return [], None
    if nvml.nvmlInit_v2() != 0:
        return [], None
    try:
        count, cuda = ctypes.c_uint(), ctypes.c_int()
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda))
        devices = [device for number in range(count.value) if (device := _device(nvml, number))]
        return devices, (cuda.value // 1000, cuda.value % 1000 // 10) if cuda.value else None
    finally:
        nvml.nvmlShutdown()


def _device(nvml: ctypes.CDLL, number: int) -> Device | None:
    """Return None for a GPU that this job's cgroup may not open."""
    handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    uuid = ctypes.create_string_buffer(96)
    failed = (
        nvml.nvmlDeviceGetHandleByIndex_v2(number, ctypes.byref(handle))
        or nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
        or nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
    )
    return None if failed else Device(uuid.value.decode(), Arch(major.value, minor.value))
