"""This CPU's features, from the CPUID instruction. Under an emulator, /proc/cpuinfo shows the host's."""

from __future__ import annotations

import ctypes
import mmap
import re
from pathlib import Path

# void cpuid(uint32_t leaf, uint32_t registers[4]), with subleaf 0
_CPUID = bytes.fromhex(
    "53 89f8 31c9 0fa2"  # push rbx; mov eax, edi; xor ecx, ecx; cpuid
    "8906 895e04 894e08 89560c"  # store eax, ebx, ecx and edx at rsi
    "5b c3"  # pop rbx; ret
)
# uint32_t enabled_state(void)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

_EBX, _ECX = 1, 2
_BITS = {
    (1, _ECX): {
        "pni": 0,
        "ssse3": 9,
        "fma": 12,
        "cx16": 13,
        "sse4_1": 19,
        "sse4_2": 20,
        "movbe": 22,
        "popcnt": 23,
        "xsave": 27,
        "avx": 28,
        "f16c": 29,
    },
    (7, _EBX): {
        "bmi1": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (0x80000001, _ECX): {"lahf_lm": 0, "abm": 5},
}
# The registers that the kernel must save for a feature to be usable.
_STATE = {"avx": 0x06, "avx512f": 0xE6}


def detect() -> tuple[set[str], int]:
    """Return the features, and 0 for the length of vectors, which is part of each feature here."""
    try:
        return _features(), 0
    except OSError:  # a security policy forbids executable memory
        flags = re.search(r"(?m)^flags\s*:(.*)", Path("/proc/cpuinfo").read_text())
        return set(flags[1].split() if flags else ()), 0


def _features() -> set[str]:
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as page:
        page.write(_CPUID + _XGETBV)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        cpuid = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_void_p)(address)

        def read(leaf: int, register: int) -> int:
            registers = (ctypes.c_uint32 * 4)()
            cpuid(leaf, registers)
            return int(registers[register])

        features = set()
        for (leaf, register), bits in _BITS.items():
            exists = leaf <= read(leaf & 0x80000000, 0)
            value = read(leaf, register) if exists else 0
            features |= {feature for feature, bit in bits.items() if value >> bit & 1}
        state = ctypes.CFUNCTYPE(ctypes.c_uint32)(address + len(_CPUID))() if "xsave" in features else 0
    return features - {feature for feature, needed in _STATE.items() if state & needed != needed}
