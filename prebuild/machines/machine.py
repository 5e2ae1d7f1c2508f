"""What sets one type of machine apart from another."""

from __future__ import annotations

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
