"""Which compilers go together, as tables."""

from ...model.words import Version

# From this nvcc on, the newest gcc that it accepts.
_NEWEST_GCC: dict[Version, int] = {
    (11, 0): 9,
    (11, 1): 10,
    (11, 4): 11,
    (12, 0): 12,
    (12, 4): 13,
    (12, 8): 14,
    (13, 0): 15,
}

# From this torch on, the oldest gcc that compiles its headers.
_OLDEST_GCC: dict[Version, int] = {(2, 0): 7, (2, 2): 9, (2, 12): 11}

# From this torch on, the glibc that its own wheels need. Our ops need no more.
_GLIBC: dict[Version, str] = {(2, 0): "2.17", (2, 7): "2.28"}


def newest_gcc(nvcc: Version) -> int:
    return _NEWEST_GCC[max((first for first in _NEWEST_GCC if first <= nvcc), default=min(_NEWEST_GCC))]


def oldest_gcc(torch: Version) -> int:
    return _OLDEST_GCC[max(first for first in _OLDEST_GCC if first <= torch)]


def managed_gcc(nvcc: Version) -> int:
    """12 where it works. nvcc 12.0 to 12.3 accept it, but trip over pybind11 with it."""
    return min(newest_gcc(nvcc), 11) if () < nvcc < (12, 4) else 12


def managed_glibc(torch: Version) -> str:
    return _GLIBC[max(first for first in _GLIBC if first <= torch)]
