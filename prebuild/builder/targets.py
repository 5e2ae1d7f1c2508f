"""Chooses the hardware to build for where the user has not named it all, and refuses a request that can't be built."""

from __future__ import annotations

import os

from ..accelerators import has_gpus
from ..accelerators.arch import Arch, each_once
from ..accelerators.cuda.archs import buildable_for, parse_archs, why_cuda_cannot_build
from ..accelerators.cuda.devices import find_gpus
from ..errors import UsageError
from ..machines import HOST, MACHINES
from ..model.cpu import require_levels_of, with_any_vectors
from ..model.request import BuildRequest, Target, combine, targets_to_build
from ..node.environment import Environment
from ..node.facts import Node
from ..providers.catalog import provider_of
from ..versions import Version, parse_version


def choose_targets(
    environment: Environment, accelerator: str, levels: tuple[int, ...], archs: tuple[Arch, ...], *, mixed: bool
) -> tuple[Target, ...]:
    """Fill in the defaults."""
    levels = levels or default_levels(environment)
    visible: tuple[Arch, ...] = ()
    if has_gpus(accelerator) and not archs:
        archs, visible = archs_here(environment), _visible_archs(environment)
        if not archs:
            raise UsageError(
                "No GPU is visible here, so say which to build for, as in --arch '7.0;7.5;8.0' or --arch A100.",
                fix="For nodes without GPUs, use --accelerator cpu.",
            )
    archs = _within_reach(parse_version(environment.cuda), archs)
    this_node = combine(levels, visible, mixed=True) if visible else ()
    return tuple(dict.fromkeys(targets_to_build(levels, archs, mixed=mixed) + this_node))


def default_levels(environment: Environment) -> tuple[int, ...]:
    machine = environment.machine
    return tuple(sorted({*MACHINES[machine].default_levels, with_any_vectors(Node(environment).cpu_level)}))


def archs_here(environment: Environment) -> tuple[Arch, ...]:
    """Return the archs in TORCH_CUDA_ARCH_LIST and those of the visible GPUs, which an image's list may lack."""
    return each_once([*_listed_archs(parse_version(environment.cuda)), *_visible_archs(environment)])


def _visible_archs(environment: Environment) -> tuple[Arch, ...]:
    """Return the archs to build for the visible GPUs. A listed arch is taken as it is written, if it runs there."""
    cuda = parse_version(environment.cuda)
    listed, archs = _listed_archs(cuda), []
    for gpu in find_gpus().archs if environment.machine == HOST else ():
        arch = max((each for each in listed if each.cubin_runs_on(gpu)), default=buildable_for(cuda, gpu))
        if arch or not listed:  # With no list, a GPU that this CUDA can't build for is refused later.
            archs.append(arch or gpu)
    return each_once(archs)


def _within_reach(cuda: Version, archs: tuple[Arch, ...]) -> tuple[Arch, ...]:
    """Let an arch that is too new for this CUDA give way to another of the list that runs there, as in `Blackwell`."""

    def reachable(arch: Arch) -> Arch:
        older = None if arch.suffix else buildable_for(cuda, arch)
        return older._replace(ptx=arch.ptx) if older and older in {each.cubin for each in archs} else arch

    return each_once(list(map(reachable, archs)))


def _listed_archs(cuda: Version) -> tuple[Arch, ...]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    try:
        return _within_reach(cuda, parse_archs(listed)) if listed and listed != "native" else ()
    except UsageError as error:
        raise UsageError(f"TORCH_CUDA_ARCH_LIST: {error.cause}", fix=error.fix) from None


def with_newer_gpus(targets: tuple[Target, ...]) -> list[Target]:
    """Add each mixed node without its oldest kinds of GPU, because a job may be given only the newer kinds."""
    newer = [each._replace(gpus=each.gpus[start:]) for each in targets for start in range(1, len(each.gpus) - 1)]
    return list(dict.fromkeys([*newer, *targets]))


def check_request(environment: Environment, request: BuildRequest) -> None:
    environment.require_support(request.accelerator)
    for op in request.ops.names:
        provider_of(environment, op).require_support()
    require_levels_of(environment.machine, request.cpu_levels)
    cuda = parse_version(environment.cuda)
    for arch in request.archs:
        if reason := why_cuda_cannot_build(cuda, arch):
            other = buildable_for(cuda, arch)
            fix = f"Build arch {other}, whose code runs there" if other else "Leave that arch out"
            raise UsageError(
                f"torch {environment.torch_version} uses CUDA {environment.cuda}, and {reason}.",
                fix=f"{fix}, or use a torch that was built with such a CUDA.",
            )
