"""Intel's and AMD's CPUs, with the four microarchitecture levels of their ABI."""

from ..machine import Level, Machine

MACHINE = Machine(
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
