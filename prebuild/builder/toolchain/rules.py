"""These tables say which compilers go together."""

from __future__ import annotations

from ...machines import HOST, MACHINES
from ...versions import Version

# Each nvcc and its successors accept up to this gcc. 11.4 and 11.5 claim gcc 11, but cannot parse its headers.
_NEWEST_GCC: dict[Version, int] = {
    (11, 0): 9,
    (11, 1): 10,
    (11, 6): 11,
    (12, 0): 12,
    (12, 4): 13,
    (12, 8): 14,
    (13, 0): 15,
}

# Early updates of nvcc 11.6 cannot parse gcc 11's headers, and 12.0 to 12.3 trip over pybind11 with gcc 12.
_SAFE_GCC: dict[Version, int] = {(11, 6): 10, (12, 0): 11, (12, 1): 11, (12, 2): 11, (12, 3): 11}

# Each torch and its successors need at least this gcc to compile their headers.
_OLDEST_GCC: dict[Version, int] = {(1, 12): 7, (2, 2): 9, (2, 12): 11}

# The wheels of each torch and its successors need this glibc. Our ops need no more.
_GLIBC: dict[Version, str] = {(1, 12): "2.17", (2, 7): "2.28"}


def newest_gcc(nvcc: Version) -> int:
    return _NEWEST_GCC[max((first for first in _NEWEST_GCC if first <= nvcc), default=min(_NEWEST_GCC))]


def oldest_gcc(torch: Version) -> int:
    return _OLDEST_GCC[max(first for first in _OLDEST_GCC if first <= torch)]


def safe_gcc(nvcc: Version) -> int:
    """Return the newest gcc that is not known to fail with this nvcc. That nvcc may accept a newer one."""
    return _SAFE_GCC.get(nvcc, newest_gcc(nvcc)) if nvcc else 99


def managed_gcc(nvcc: Version, machine: str = HOST) -> int:
    return min(safe_gcc(nvcc), MACHINES[machine].newest_managed_gcc)


def managed_glibc(torch: Version) -> str:
    return _GLIBC[max(first for first in _GLIBC if first <= torch)]
