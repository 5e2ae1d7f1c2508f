"""This CPU's features, as the kernel tells them to each process. Under an emulator, /proc/cpuinfo shows the host's."""

from __future__ import annotations

import ctypes

_AT_HWCAP = 16
_BITS = {"fp": 0, "asimd": 1, "sve": 22}
_PR_SVE_GET_VL = 51
_LENGTH_MASK = 0xFFFF


def detect() -> tuple[set[str], int]:
    """Return the features, and the length in bits that SVE's vectors have for this thread."""
    libc = ctypes.CDLL(None)
    capabilities = libc.getauxval(ctypes.c_ulong(_AT_HWCAP))
    length = libc.prctl(_PR_SVE_GET_VL, 0, 0, 0, 0)  # It is -1 without SVE.
    return {name for name, bit in _BITS.items() if capabilities >> bit & 1}, 8 * (max(length, 0) & _LENGTH_MASK)
