"""Working out why nothing fits a node, once selection has found nothing, and what would cure that."""

from __future__ import annotations

import difflib
import shlex
import shutil
import sys
from contextlib import suppress

from ..cache.index import OpIndex
from ..cache.reader import Cache
from ..errors import CorruptError
from ..load.local import LocalOps
from ..load.setup import has_op_wheels
from ..model.gpu import Arch, buildable_for, why_cuda_cannot_build
from ..model.manifest import Artifact, Stack
from ..model.ops import OpChoice
from ..model.request import BuildRequest
from ..model.revocation import ids_among, is_revoked
from ..model.selection import Obstacle, OpRequest, Rejection, select
from ..model.target import Target
from ..node.facts import Node
from ..text import count
from ..versions import parse_version
from .advice import Miss

_STACKS_TO_TRY = 5
_TRUST_IT = "Add its signer's key to DSPREBUILD_TRUSTED_KEYS, or build it again with a trusted DSPREBUILD_SIGNING_KEY"


def explain_miss(
    request: OpRequest,
    node: Node,
    cache: Cache,
    index: OpIndex,
    local: list[Artifact],
    seen_revoked: set[str],
    builder_python: str | None = None,
) -> Miss:
    """`local` holds the op's builds on the node, and `seen_revoked` what any cache has revoked."""
    revoked = seen_revoked | index.barred
    usable = [artifact for artifact in index.artifacts + local if not is_revoked(artifact, revoked)]
    rejections = select(request, node, usable or _in_other_stacks(request, node, cache)).rejections
    outdated = select(request, node, [each for each in index.artifacts if is_revoked(each, revoked)]).choice
    nearest = rejections[0] if rejections and not outdated else None
    obstacle = nearest.obstacle if nearest else None
    plain_fix = _fix_that_is_no_build(request, node, obstacle)
    miss = Miss(
        op=request.op,
        node=f"{node.environment}, {request.accelerator} accelerator, {node.hardware(request.accelerator)}",
        cache=str(cache),
        reason="",
        advice=plain_fix or _advice(request, node, obstacle),
        request=_build_for(request, node, cache, obstacle),
        is_curable=not plain_fix,
        revoke_first=outdated.id if outdated else "",
        program=_program(builder_python),
        verb="fix" if has_op_wheels(node.environment.path) else "build",
    )
    if nearest and obstacle is Obstacle.TRUST:
        reason = f"{nearest.artifact} fits this node, but {nearest.reason}"
        return miss._replace(reason=reason, advice=_TRUST_IT, is_curable=True, is_untrusted=True)
    if outdated:
        reason = f"the cache is out of date: it lists {outdated}, which another cache has revoked"
    elif index.unknown:
        reason = f"this dsprebuild cannot read {count(len(index.unknown), 'build')} of it: upgrade, or run `verify`"
    elif nearest:
        reason = f"the nearest is {nearest.artifact}, but {_why_it_does_not_fit(nearest, node)}"
    elif cache.exists():
        reason = "the cache has no build of it"
    else:
        reason = "the cache is empty or does not exist; if your ops are elsewhere, set DSPREBUILD_CACHE"
    return miss._replace(reason=f"{reason} ({len(ids_among(revoked))} revoked)" if revoked else reason)


def _why_it_does_not_fit(rejection: Rejection, node: Node) -> str:
    """A changed file reads like tampering, although its usual cause is an upgrade."""
    provider, built_for = node.environment.provider, rejection.artifact.manifest.provenance.version
    if rejection.obstacle is Obstacle.INPUTS and built_for != provider.version:
        return f"it was built for {provider.title} {built_for}, and this is {provider.version}"
    return rejection.reason


def _fix_that_is_no_build(request: OpRequest, node: Node, obstacle: Obstacle | None) -> str:
    if obstacle is Obstacle.LIBRARY:
        return "Install that library on this node, or add its folder to LD_LIBRARY_PATH."
    cuda = parse_version(node.stack.cuda)
    for gpu in node.gpus if request.accelerator == "cuda" else ():
        if not buildable_for(cuda, gpu):
            return f"This torch's {why_cuda_cannot_build(cuda, gpu)}. Use a torch that was built with such a CUDA."
    return ""


def _advice(request: OpRequest, node: Node, obstacle: Obstacle | None) -> str:
    guess = " (no GPU is visible, so --arch is a guess)" if request.accelerator == "cuda" and not node.gpus else ""
    if obstacle is Obstacle.UNKNOWN_REQUIREMENT:
        return f"Upgrade dsprebuild in this environment, or build the op with this release{guess}"
    return f"Build it once, on any machine with this environment{guess}"


def _build_for(request: OpRequest, node: Node, cache: Cache, obstacle: Obstacle | None) -> BuildRequest:
    archs: list[Arch] = []
    if request.accelerator == "cuda":
        # With no GPU in sight any arch will load, and every CUDA builds 8.0.
        cuda = parse_version(node.stack.cuda)
        archs = sorted({buildable_for(cuda, gpu) or gpu for gpu in node.gpus}) or [Arch(8, 0)]
    # A job that finds nothing at all would miss its other ops next, so it asks for the default set.
    default_ops = node.environment.provider.default_ops(request.accelerator)
    is_first = request.op in default_ops and not cache.ops(node.stack.key)
    return BuildRequest(
        ops=OpChoice() if is_first else OpChoice.of(request.op),
        targets=(Target(node.cpu_level, tuple(archs)),),
        accelerator=request.accelerator,
        toolchain="managed" if obstacle is Obstacle.SYMBOLS else "auto",
        python=node.environment.python,
    )


def for_whole_job(miss: Miss, node: Node, cache: Cache) -> Miss:
    """Widen a job's miss, so that its one command also cures the misses that the job would meet next."""
    environment, accelerator = node.environment, miss.request.accelerator
    installed = LocalOps(environment, stores=[]).names()
    default_ops = environment.provider.default_ops(accelerator)
    ops = {miss.op, *default_ops, *cache.ops(node.stack.key)} & {
        miss.op,
        *environment.provider.available_ops(accelerator),
    }
    # With no ops named, `build` takes the default set, and `fix` the ops that are installed.
    is_implied = miss.op in installed if installed else ops.issubset(default_ops)
    request = miss.request._replace(ops=OpChoice() if is_implied else OpChoice.of(*sorted(ops)))
    way_out = f"Or set DSPREBUILD_ON_MISS=jit, and {environment.provider.title} compiles what is missing."
    return miss._replace(request=request, way_out=way_out)


def alike_stacks(stack: Stack, cache: Cache) -> list[str]:
    """Return the cache's keys, the nearest first. A key starts with its Python and torch, so alike keys are near."""

    def likeness(key: str) -> tuple[bool, float]:
        return key == stack.key, difflib.SequenceMatcher(None, stack.key[:-12], key[:-12]).ratio()

    return sorted(cache.stacks(), key=likeness, reverse=True)


def _in_other_stacks(request: OpRequest, node: Node, cache: Cache) -> list[Artifact]:
    for key in alike_stacks(node.stack, cache)[:_STACKS_TO_TRY]:
        with suppress(CorruptError):
            if artifacts := cache.index(key, request.op).artifacts:
                return artifacts
    return []


def _program(builder_python: str | None) -> str:
    """Return the words that start a dsprebuild which can build, if this environment knows of one."""
    if builder_python:
        return shlex.join([builder_python, "-m", "dsprebuild"])
    return "dsprebuild" if shutil.which("dsprebuild") else shlex.join([sys.executable, "-m", "dsprebuild"])
