"""This module chooses the hardware to build for, where the user has not named all of it."""

from __future__ import annotations

import os

from ..errors import UsageError
from ..machines import HOST, MACHINES
from ..model.cpu import with_any_vectors
from ..model.gpu import Arch, buildable_for, parse_archs
from ..model.target import Target, targets_to_build
from ..model.words import parse_version
from ..node.cpu import level_to_assume
from ..node.gpus import find_gpus
from ..node.installation import Installation


def choose_targets(
    installation: Installation, accelerator: str, levels: tuple[int, ...], archs: tuple[Arch, ...], *, mixed: bool
) -> tuple[Target, ...]:
    """Fill in the defaults."""
    levels = levels or default_levels(installation)
    if accelerator == "cuda" and not archs:
        archs = archs_here(installation)
        mixed = mixed or not _listed_archs()  # The GPUs that are visible share this node.
        if not archs:
            raise UsageError(
                "No GPU is visible here, so say which to build for, as in --arch '7.0;7.5;8.0' or --arch A100.",
                fix="For nodes without GPUs, use --accelerator cpu.",
            )
    return targets_to_build(levels, archs, mixed=mixed)


def default_levels(installation: Installation) -> tuple[int, ...]:
    machine = installation.environment.machine
    return tuple(sorted({*MACHINES[machine].default_levels, with_any_vectors(level_to_assume(machine))}))


def archs_here(installation: Installation) -> tuple[Arch, ...]:
    """Return the archs in TORCH_CUDA_ARCH_LIST, or else those of the visible GPUs."""
    cuda = parse_version(installation.environment.cuda)
    gpus = find_gpus().archs if installation.environment.machine == HOST else ()
    return _listed_archs() or tuple(sorted({buildable_for(cuda, gpu) or gpu for gpu in gpus}))


def _listed_archs() -> tuple[Arch, ...]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    try:
        return parse_archs(listed) if listed and listed != "native" else ()
    except UsageError as error:
        raise UsageError(f"TORCH_CUDA_ARCH_LIST: {error.cause}", fix=error.fix) from None


def with_newer_gpus(targets: tuple[Target, ...]) -> list[Target]:
    """Add each mixed node without its oldest kinds of GPU, because a job may be given only the newer kinds."""
    newer = [each._replace(gpus=each.gpus[start:]) for each in targets for start in range(1, len(each.gpus) - 1)]
    return list(dict.fromkeys([*newer, *targets]))
