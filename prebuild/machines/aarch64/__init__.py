"""Arm's 64-bit CPUs, such as Grace and Graviton. All have NEON, and the newer ones have SVE too.

Most SVE code asks for the vectors' length as it runs. The levels with a length are for code that fixes it.
"""

from ..machine import Level, Machine

_SVE = "armv8.2-a+sve"

MACHINE = Machine(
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
