"""This script prints the driver's CUDA version and its GPUs. It starts CUDA, so it runs in a process of its own."""

from __future__ import annotations

import ctypes
import json
import uuid

_MAJOR, _MINOR = 75, 76  # the numbers of the device attributes that make up a compute capability


def _number(function: ctypes._NamedFuncPointer, *arguments: int) -> int:
    result = ctypes.c_int()
    if status := function(ctypes.byref(result), *arguments):
        raise SystemExit(f"{function.__name__} failed with status {status}")
    return result.value


def _describe(cuda: ctypes.CDLL, ordinal: int) -> tuple[str, int, int]:
    device, name = _number(cuda.cuDeviceGet, ordinal), ctypes.create_string_buffer(16)
    cuda.cuDeviceGetUuid(name, device)
    major, minor = (_number(cuda.cuDeviceGetAttribute, attribute, device) for attribute in (_MAJOR, _MINOR))
    return f"GPU-{uuid.UUID(bytes=name.raw)}", major, minor


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    if cuda.cuInit(0):  # The job will get no GPU either.
        print(json.dumps([0, []]))
    else:
        devices = [_describe(cuda, ordinal) for ordinal in range(_number(cuda.cuDeviceGetCount))]
        print(json.dumps([_number(cuda.cuDriverGetVersion), devices]))


if __name__ == "__main__":
    main()
