"""The table of machine types. Each also has a module of its name here, which reads the features of its CPU."""

from __future__ import annotations

import os

from ..lazy import NamedTuple


class Level(NamedTuple):
    """A set of CPU features that code can require. The rest of dsprebuild passes its number around."""

    number: int  # It is unique among all machines, and of two levels that a CPU runs, the greater is the faster.
    name: str  # Manifests store this.
    march: str  # gcc's `-march`
    added_features: str = ""  # what it adds to the levels below, as Linux names the features
    aliases: tuple[str, ...] = ()
    vector_bits: int = 0  # If this is set, the code is for vectors of just this length.


class Machine(NamedTuple):
    name: str  # as `uname -m` prints it
    aliases: tuple[str, ...]
    levels: tuple[Level, ...]  # The first runs on every CPU.
    default_levels: tuple[int, ...]
    elf_number: int  # e_machine
    largest_page: int  # Binaries must load with pages of up to this many bytes.
    conda_platform: str
    cuda_target: str  # its folder below a toolkit's `targets`
    cpuinfo_name: str  # as py-cpuinfo names it
    own_headers: tuple[str, ...]  # Only a compiler for this machine has them.
    newest_managed_gcc: int
    emulated_cpu: str  # QEMU's name for a CPU to check ops on
    emulated_level: int
    emulated_cpuinfo: str = ""  # Emulated programs read this in place of the host's /proc/cpuinfo.

    @property
    def triplet(self) -> str:
        """Debian names folders and cross compilers so."""
        return f"{self.name}-linux-gnu"


# Intel's and AMD's CPUs, with the four microarchitecture levels of their ABI.
_X86_64 = Machine(
    name="x86_64",
    aliases=("x86-64", "amd64"),
    levels=(
        Level(1, "x86-64", "x86-64", aliases=("v1", "x86-64-v1")),
        Level(2, "x86-64-v2", "x86-64-v2", "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3", ("v2",)),
        Level(3, "x86-64-v3", "x86-64-v3", "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave", ("v3", "avx2")),
        Level(4, "x86-64-v4", "x86-64-v4", "avx512bw avx512cd avx512dq avx512f avx512vl", ("v4", "avx512", "avx-512")),
    ),
    default_levels=(3, 4),
    elf_number=62,
    largest_page=2**12,
    conda_platform="linux-64",
    cuda_target="x86_64-linux",
    cpuinfo_name="X86_64",
    own_headers=("cpuid.h", "emmintrin.h", "immintrin.h", "x86intrin.h", "xmmintrin.h"),
    newest_managed_gcc=12,
    emulated_cpu="max",
    emulated_level=3,
)

# Arm's 64-bit CPUs, such as Grace and Graviton. All have NEON, and the newer ones have SVE too.
# Most SVE code asks for the vectors' length as it runs. The levels with a length are for code that fixes it.
_SVE = "armv8.2-a+sve"
_AARCH64 = Machine(
    name="aarch64",
    aliases=("arm64",),
    levels=(
        Level(5, "neon", "armv8-a", "asimd fp", ("armv8-a", "graviton2")),
        Level(6, "sve", _SVE, "sve", ("grace", "graviton3", "graviton4")),
        Level(7, "sve128", _SVE, vector_bits=128),
        Level(8, "sve256", _SVE, vector_bits=256),
        Level(9, "sve512", _SVE, vector_bits=512),
    ),
    default_levels=(5, 6),
    elf_number=183,
    largest_page=2**16,
    conda_platform="linux-aarch64",
    cuda_target="sbsa-linux",
    cpuinfo_name="ARM_8",
    own_headers=("arm_neon.h", "arm_sve.h"),
    newest_managed_gcc=14,
    emulated_cpu="max,pauth=off,sve256=on",  # Emulating pointer authentication would take most of the time.
    emulated_level=8,
    # Importing torch 2.14 crashes unless this names an Arm core. This one is a Neoverse N1.
    emulated_cpuinfo="processor\t: 0\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    "CPU variant\t: 0x0\nCPU part\t: 0xd0c\nCPU revision\t: 0\n\n",
)

MACHINES = {machine.name: machine for machine in (_X86_64, _AARCH64)}
HOST = os.uname().machine  # It may be one that we do not support.
