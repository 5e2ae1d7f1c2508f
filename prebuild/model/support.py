"""Whether dsprebuild supports a stack. Commands, the hook and `doctor` all ask here, so their answers agree."""

from __future__ import annotations

from ..accelerators import ACCELERATORS, KNOWN_ACCELERATORS, has_gpus
from ..errors import UsageError
from ..formats import MANYLINUX, is_within
from ..lazy import NamedTuple
from ..machines import MACHINES
from ..versions import Version, dotted, parse_version

OLDEST_PYTHON = (3, 8)
OLDEST_TORCH = (1, 12)
OLDEST_CUDA = (11, 0)
PORTABLE_SYMBOLS = MANYLINUX["2_28"]  # the newest version of each family that a portable binary may use

# The last torch that was released for each old CUDA. It stands in for a version that a log does not show.
_LAST_TORCH: dict[Version, str] = {
    (10, 2): "1.12",
    (11, 0): "1.7",
    (11, 1): "1.10",
    (11, 3): "1.12",
    (11, 5): "1.11",
    (11, 6): "1.13",
}


class Versions(NamedTuple):
    """What a job runs on. A field that keeps its default is unknown, and is taken to be supported."""

    system: str = ""  # It is Linux, Windows or macOS.
    machine: str = ""  # It is spelt as `uname -m` prints it.
    accelerator: str = ""
    python: Version = ()
    torch: str = ""
    cuda: Version | None = None  # This is the CUDA that torch was built with. It is empty if torch has none.


def why_unsupported(versions: Versions) -> UsageError | None:
    """Return the error with which dsprebuild refuses this stack, or None if it supports it."""
    if foreign := _foreign_part(versions):
        return UsageError(
            f"dsprebuild supports CUDA and CPU ops on Linux for x86-64 and aarch64, not {foreign}.",
            fix="The JIT compiles the ops there, as it does without dsprebuild.",
        )
    if () < versions.python < OLDEST_PYTHON:
        return UsageError(
            f"Python {dotted(versions.python)} is too old.", fix=f"Upgrade to Python {dotted(OLDEST_PYTHON)} or newer."
        )
    torch = versions.torch or _LAST_TORCH.get(versions.cuda or (), "")
    if () < parse_version(torch) < OLDEST_TORCH:
        version = versions.torch or f"{torch} or older, which alone has builds for this CUDA,"
        return UsageError(f"torch {version} is too old.", fix=f"Upgrade to torch {dotted(OLDEST_TORCH)} or newer.")
    if has_gpus(versions.accelerator) and versions.cuda == ():
        return UsageError(
            f"torch {versions.torch or 'here'} is CPU-only, so it has no use for GPU code.",
            fix="Leave out --arch and --accelerator, or give --python an environment with a CUDA torch.",
        )
    if versions.accelerator != "cpu" and () < (versions.cuda or ()) < OLDEST_CUDA:
        return UsageError(
            f"This torch uses CUDA {dotted(versions.cuda or ())}, and only CUDA 11 and newer get prebuilt GPU ops.",
            fix="Install torch's build for CUDA 11, such as 1.12.1+cu116 or 1.13.1. For jobs without GPUs, give "
            "`fix` or `build` --accelerator cpu.",
        )
    return None


def _foreign_part(versions: Versions) -> str:
    if versions.system not in ("", "Linux"):
        return versions.system
    if versions.accelerator not in ("", *ACCELERATORS):
        known = KNOWN_ACCELERATORS.get(versions.accelerator)
        return known.title if known else f"the {versions.accelerator} accelerator"
    return "" if versions.machine in MACHINES else versions.machine


def is_portable(symbols: dict[str, Version]) -> bool:
    """Whether a binary that uses these symbol versions loads wherever a current torch does."""
    return is_within(symbols, "2_28")
