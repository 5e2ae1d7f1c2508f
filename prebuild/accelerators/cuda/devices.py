"""The GPUs that this process may use, found without starting CUDA in it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping

from ...errors import DsprebuildError
from ...lazy import NamedTuple
from ...versions import Version
from ..arch import Arch

_NO_DRIVER = 9  # a status of the management library
_CHILD_SECONDS = 60


class Gpus(NamedTuple):
    archs: tuple[Arch, ...] = ()
    driver: Version | None = None  # the newest CUDA that it supports


class Device(NamedTuple):
    uuid: str
    arch: Arch


def find_gpus() -> Gpus:
    devices, driver = ask_driver()
    return Gpus(usable_archs(devices), driver)


def usable_archs(devices: list[Device]) -> tuple[Arch, ...]:
    """The answer holds only for now, since a script may set CUDA_VISIBLE_DEVICES until it starts CUDA."""
    archs = _ask_running_cuda() or {device.arch for device in visible(devices, os.environ)}
    return tuple(sorted(archs))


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
    return _ask_nvml() or _ask_cuda_in_child()


def _ask_nvml() -> tuple[list[Device], Version | None] | None:
    """Return None if the management library is missing or can't tell, as in some containers and on some Jetsons."""
    if not (nvml := _library("libnvidia-ml.so.1")):
        return None
    if status := nvml.nvmlInit_v2():
        # The toolkit's stub of the library also says that no driver is loaded, so the kernel has to agree.
        return ([], None) if status == _NO_DRIVER and not os.path.exists("/proc/driver/nvidia") else None
    try:
        count, cuda, handle = ctypes.c_uint(), ctypes.c_int(), ctypes.c_void_p()
        if nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return None
        nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda))
        devices = []
        for number in range(count.value):
            if nvml.nvmlDeviceGetHandleByIndex_v2(number, ctypes.byref(handle)):
                continue  # This job's cgroup may not open that GPU.
            if not (device := _device(nvml, handle)):
                return None
            devices.append(device)
        return devices, _version(cuda.value)
    finally:
        nvml.nvmlShutdown()


def _device(nvml: ctypes.CDLL, handle: ctypes.c_void_p) -> Device | None:
    major, minor, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(96)
    failed = nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
    if failed or nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid)):
        return None
    return Device(uuid.value.decode(), Arch(major.value, minor.value))


def _ask_cuda_in_child() -> tuple[list[Device], Version | None]:
    """Return what the management library would: every GPU, in the order of the bus."""
    if not _library("libcuda.so.1"):
        return [], None
    import json
    import subprocess

    variables = {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "ask_cuda.py")]
    try:
        child = subprocess.run(command, env=variables, capture_output=True, check=True, timeout=_CHILD_SECONDS)
        cuda, devices = json.loads(child.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise DsprebuildError(
            f"Neither libnvidia-ml.so.1 nor libcuda.so.1 tells which GPUs this node has: {error}",
            fix="Check the driver with `nvidia-smi`. A container needs `utility` in NVIDIA_DRIVER_CAPABILITIES.",
        ) from None
    return [Device(uuid, Arch(major, minor)) for uuid, major, minor in devices], _version(cuda)


def _library(soname: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(soname)
    except OSError:
        return None


def _version(cuda: int) -> Version | None:
    return (cuda // 1000, cuda % 1000 // 10) if cuda else None
