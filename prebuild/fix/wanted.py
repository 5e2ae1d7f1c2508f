"""Deciding which environment is to be fixed, which ops its job will need, and for which hardware."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..accelerators import accelerator_with, has_gpus
from ..accelerators.arch import Arch
from ..accelerators.cuda.archs import buildable_for, why_cuda_cannot_build
from ..builder.targets import archs_here, choose_targets, default_levels
from ..errors import UsageError
from ..messages import say
from ..model.cpu import runs_on, with_any_vectors
from ..model.manifest import Artifact
from ..model.ops import OpChoice
from ..model.providers import kind_of
from ..model.request import BuildRequest
from ..node.environment import Environment
from ..node.facts import cpu_level
from ..node.finding import active_environment, environment_at, find_environment, is_out_of_others_reach
from ..providers.catalog import available_ops, default_ops, likely_ops, required_providers, training_set, unasked_ops
from ..versions import parse_version


class Earlier(NamedTuple):
    """What the environment had before, perhaps for another torch or another release of its provider."""

    artifacts: Sequence[Artifact] = ()
    is_own: bool = False  # They were installed or fixed for this environment, and not merely found in its cache.
    listed: Sequence[str] = ()  # the ops that the cache has for this torch


def environment_to_fix(python: str | None, in_log: Path | None) -> Environment:
    """Take `python`, the active environment or the log's. With no log, ours is first if it has DeepSpeed.

    The log's environment is only read. None of its code runs until the user has seen it in the plan.
    """
    if not python and not in_log and find_spec("deepspeed"):  # A miss names the job's own dsprebuild.
        return find_environment(sys.executable)
    environment = find_environment(python) if python else active_environment()
    # An active environment with no DeepSpeed, such as conda's base, is less likely the job's than the log's.
    if environment and (python or not in_log or required_providers(environment)):
        if in_log and os.path.realpath(in_log) != os.path.realpath(environment.prefix):
            say(f"Note: the log is from {in_log}. To fix that environment instead, name it with --python.")
        return environment
    if in_log:
        with suppress(UsageError, OSError):
            if is_out_of_others_reach(named := environment_at(in_log.resolve())):
                return named
    try:
        return environment or find_environment()
    except UsageError:
        where = f"the log's, {in_log}, is not one of yours on this machine" if in_log else "no log names one"
        raise UsageError(
            f"No environment with torch is active, and {where}.",
            fix="Activate your training environment, or name it with --python.",
        ) from None


def choose_accelerator(environment: Environment, in_log: BuildRequest, earlier: Earlier) -> str:
    """Take the log's accelerator if it shows one, since a job with a CUDA torch may still run without a GPU."""
    if not environment.cuda:
        if has_gpus(in_log.accelerator) or in_log.archs:
            say("Warning: the log is from a job on GPUs, but this torch has no CUDA. Is this the job's environment?")
        return environment.default_accelerator
    if in_log.accelerator or in_log.archs:
        return in_log.accelerator or accelerator_with(in_log.archs)
    had = {each.manifest.identity.accelerator for each in earlier.artifacts if each.stack.cuda}
    chose_cpu = earlier.is_own and had == {"cpu"} and not archs_here(environment)
    only_on_cpu = set(in_log.ops.names).difference(available_ops(environment, accelerator_with(environment.cuda)))
    if chose_cpu or only_on_cpu.intersection(available_ops(environment, "cpu")):
        return "cpu"
    return environment.default_accelerator


def wanted_build(environment: Environment, given: BuildRequest, in_log: BuildRequest, earlier: Earlier) -> BuildRequest:
    """Fill in what the user left open in `given`: from the log, from the earlier builds, and from this host."""
    builds = [each for each in earlier.artifacts if each.manifest.identity.accelerator == given.accelerator]
    earlier = earlier._replace(artifacts=builds)
    ops = _ops(environment, given, in_log, earlier)
    archs = (given.archs or _archs(environment, in_log, earlier)) if has_gpus(given.accelerator) else []
    levels = given.cpu_levels or _levels(environment, earlier)
    mixed = any(each.manifest.provenance.mixed for each in builds) or given.is_mixed or in_log.is_mixed
    targets = choose_targets(environment, given.accelerator, tuple(levels), tuple(archs), mixed=mixed)
    more_levels = [] if given.cpu_levels else in_log.cpu_levels
    more = [target._replace(cpu_level=level) for level in more_levels for target in targets]
    toolchain = in_log.toolchain if given.toolchain == "auto" else given.toolchain
    return given._replace(ops=ops, targets=tuple(dict.fromkeys([*targets, *more])), toolchain=toolchain)


def needed_first(
    environment: Environment, wanted: BuildRequest, given: BuildRequest, in_log: BuildRequest, earlier: Earlier
) -> BuildRequest:
    """Return the part of `wanted` that the job needs to start: its ops, for its hardware or else this host's."""
    needed = {*given.ops.names, *in_log.ops.names, *(each.op for each in earlier.artifacts if earlier.is_own)}
    always = unasked_ops(environment, wanted.accelerator)
    if in_log != BuildRequest() and not given.ops.names and needed.issubset(always):
        # The job failed before it came to its optimizer. A cache that has a likely one shows what people use here.
        likely = likely_ops(environment, wanted.accelerator)
        needed.update([op for op in likely if op in earlier.listed] or likely)
    ops = [op for op in wanted.ops.names if not needed or op in needed or op in always or kind_of(op).is_optional]
    here = [level for level in wanted.cpu_levels if runs_on(with_any_vectors(level), cpu_level())]
    levels = given.cpu_levels or in_log.cpu_levels or here[-1:] or wanted.cpu_levels
    targets = [target for target in wanted.targets if target.cpu_level in levels]
    if not given.archs and set(wanted.archs).issuperset(in_log.archs):
        targets = [target for target in targets if set(in_log.archs).issuperset(target.gpus)] or targets
    return wanted._replace(ops=wanted.ops._replace(names=tuple(ops)), targets=tuple(targets))


def _ops(environment: Environment, given: BuildRequest, in_log: BuildRequest, earlier: Earlier) -> OpChoice:
    """Choose the ops. A log shows only the first that failed, so unless the others are known it is the default set."""
    accelerator = given.accelerator
    had = {artifact.op for artifact in earlier.artifacts}
    is_known = given.ops.names or (earlier.is_own and had and had.issuperset(in_log.ops.names))
    optional = [op for op in default_ops(environment, accelerator) if kind_of(op).is_optional]
    usual = [*optional, *(unasked_ops if is_known else training_set)(environment, accelerator)]
    recorded = [op for op in given.ops.names if kind_of(op).is_recorded(op)]
    available = [*available_ops(environment, accelerator), *recorded]
    names = {*given.ops.names, *in_log.ops.names, *had, *usual}.intersection(available)
    return OpChoice(tuple(sorted(names)), given.ops.named.union(in_log.ops.names).intersection(available))


def _levels(environment: Environment, earlier: Earlier) -> list[int]:
    """Keep the environment's own levels if this CPU runs one of them. Otherwise add them to the defaults."""
    had = {each.manifest.requirements.cpu_level or 0 for each in earlier.artifacts} - {0}
    is_enough = earlier.is_own and any(runs_on(level, cpu_level()) for level in had)
    return sorted(had if is_enough else had.union(default_levels(environment)))


def _archs(environment: Environment, in_log: BuildRequest, earlier: Earlier) -> list[Arch]:
    """Choose the archs. An earlier one that this CUDA has dropped is left out, and the job's own is refused later."""
    cuda = parse_version(environment.cuda)
    archs = {(why_cuda_cannot_build(cuda, arch) and buildable_for(cuda, arch.gpu)) or arch for arch in in_log.archs}
    for arch in sorted({arch for each in earlier.artifacts for arch in each.manifest.requirements.gpu_code}):
        if reason := why_cuda_cannot_build(cuda, arch):
            say(f"Warning: the earlier ops also served arch {arch}, but {reason}.")
        else:
            archs.add(arch)
    if archs and not in_log.archs:  # With none at all, `choose_targets` looks at this host.
        archs.update(arch for arch in archs_here(environment) if not why_cuda_cannot_build(cuda, arch))
    return sorted(arch for arch in archs if arch.ptx or arch._replace(ptx=True) not in archs)
