"""The builder makes these changes to a recipe's flags, each for the reason that is given with it."""

from __future__ import annotations

from ..model.recipe import Flags

NAME_WORD = "TORCH_EXTENSION_NAME"
# Before glibc 2.34 these are libraries of their own, and an unversioned call gets their oldest code.
SYSTEM_LIBRARIES = ("-lpthread", "-lrt", "-ldl")


def without_name(flags: Flags) -> Flags:
    """Drop the op's name for a file that does not use it, so that ops which share the file compile it once."""
    return tuple(flag for flag in flags if not flag.startswith(f"-D{NAME_WORD}="))


def for_old_gcc(flags: Flags) -> Flags:
    """Name a CPU in place of each level, because gcc knows the names of the levels only from version 11 on."""
    first_cpus = {"v2": "nehalem", "v3": "haswell", "v4": "skylake-avx512"}
    renamed = {f"-march=x86-64-{level}": f"-march={cpu}" for level, cpu in first_cpus.items()}
    return tuple(renamed.get(flag, flag) for flag in flags)
