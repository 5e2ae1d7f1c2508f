"""Working out why nothing fits a node, once selection has found nothing, and what would cure that."""

from __future__ import annotations

import difflib
import shlex
import shutil
import sys
from contextlib import suppress

from ..accelerators import has_gpus
from ..accelerators.arch import Arch
from ..accelerators.cuda.archs import buildable_for, why_cuda_cannot_build
from ..cache.reader import Cache
from ..errors import CorruptError, UnreachableError
from ..model.manifest import Artifact, Stack
from ..model.ops import OpChoice
from ..model.providers import kind_of
from ..model.request import PLACEHOLDER, BuildRequest, Target
from ..model.revocation import ids_among, is_revoked
from ..model.selection import Obstacle, OpRequest, Rejection, select
from ..node.facts import Node
from ..providers.base import Provider
from ..providers.catalog import provider_of
from ..resolver.resolver import Miss, Resolver
from ..text import count
from ..versions import parse_version
from .advice import Advice

_STACKS_TO_TRY = 5
_TRUST_IT = "Add its signer's key to DSPREBUILD_TRUSTED_KEYS, or build it again with a trusted DSPREBUILD_SIGNING_KEY"


def explain(resolver: Resolver, miss: Miss) -> Advice:
    """Raise instead if one of the caches was out of reach, since that one may have the op."""
    request, index, node, cache = miss.request, miss.listed, resolver.node, resolver.cache
    if cause := index.incomplete:
        raise UnreachableError(
            f"No {request.op} within reach fits this node, and one cache could not be asked. {cause}",
            fix="Try again when it answers.",
        )
    provider, revoked = provider_of(node.environment, request.op), resolver.local_ops.revoked(request.op) | index.barred
    outdated = select(request, node, [each for each in index.artifacts if is_revoked(each, revoked)]).choice
    rejections = miss.rejections or select(request, node, _in_other_stacks(request.op, provider, cache)).rejections
    nearest = rejections[0] if rejections and not outdated else None
    obstacle = nearest.obstacle if nearest else None
    plain_fix = "" if obstacle is Obstacle.TRUST else _fix_that_is_no_build(request, node, obstacle)
    reason = _reason(miss, provider, cache, nearest, outdated)
    if revoked and obstacle is not Obstacle.TRUST:
        reason += f" ({len(ids_among(revoked))} revoked)"
    is_first = request.op in provider.default_ops(request.accelerator) and not cache.ops(provider.stack.key)
    build = _build_for(request, node, OpChoice() if is_first else OpChoice.of(request.op), obstacle)
    if provider.kind.is_recorded(request.op):
        build = build._replace(ops=OpChoice(), accelerator="", record=(PLACEHOLDER,))
    return Advice(
        op=request.op,
        node=f"{provider}, {request.accelerator} accelerator, {node.hardware(request.accelerator)}",
        cache=str(cache),
        reason=reason,
        lead=plain_fix or _lead(request, resolver, obstacle),
        request=build,
        is_first=is_first,
        is_curable=not plain_fix,
        is_untrusted=obstacle is Obstacle.TRUST,
        revoke_first=outdated.id if outdated else "",
        program=_program(resolver.settings.python_that_builds),
        upstream=", ".join(map(str, cache.members[1:])),
        postscript=f"{PLACEHOLDER} stands for the command that starts your job." if build.record else "",
    )


def _reason(miss: Miss, provider: Provider, cache: Cache, nearest: Rejection | None, outdated: Artifact | None) -> str:
    if nearest and nearest.obstacle is Obstacle.TRUST:
        return f"{nearest.artifact} fits this node, but {nearest.reason}"
    if outdated:
        return f"the cache is out of date: it lists {outdated}, which another cache has revoked"
    if damaged := miss.listed.damaged:
        return f"the cache's index has {count(damaged, 'damaged build')} of it: run `dsprebuild verify --repair`"
    if nearest:
        reason, built_for = nearest.reason, nearest.artifact.manifest.provenance.version
        # A changed file reads like tampering, although its usual cause is an upgrade.
        if nearest.obstacle is Obstacle.INPUTS and built_for != provider.version:
            reason = f"it was built for {provider.kind.describe(built_for)}, and this is {provider.version}"
        return f"the nearest is {nearest.artifact}, but {reason}"
    if cache.exists():
        return "the cache has no build of it"
    cache.refuse_index_url()
    return "the cache is empty or does not exist; if your ops are elsewhere, set DSPREBUILD_CACHE"


def _fix_that_is_no_build(request: OpRequest, node: Node, obstacle: Obstacle | None) -> str:
    if obstacle is Obstacle.LIBRARY:
        return "Install that library on this node, or add its folder to LD_LIBRARY_PATH."
    cuda = parse_version(node.environment.cuda)
    for gpu in node.gpus if has_gpus(request.accelerator) else ():
        if not buildable_for(cuda, gpu):
            return f"This torch's {why_cuda_cannot_build(cuda, gpu)}. Use a torch that was built with such a CUDA."
    return ""


def _lead(request: OpRequest, resolver: Resolver, obstacle: Obstacle | None) -> str:
    node, origin = resolver.node, resolver.settings.origins.get("trusted_keys")
    if obstacle is Obstacle.TRUST:  # The path is no part of the reason, which every reader of the cache may see.
        return f"trusted_keys comes from {origin}. {_TRUST_IT}" if origin else _TRUST_IT
    guess = " (no GPU is visible, so --arch is a guess)" if has_gpus(request.accelerator) and not node.gpus else ""
    if obstacle is Obstacle.UNKNOWN_REQUIREMENT:
        return f"Upgrade dsprebuild in this environment, or build the op with this release{guess}"
    if kind_of(request.op).needs_exact_arch:
        return "Record the job once, on a node with this GPU"
    return f"Build it once, on any machine with this environment{guess}"


def _build_for(request: OpRequest, node: Node, ops: OpChoice, obstacle: Obstacle | None) -> BuildRequest:
    archs: list[Arch] = []
    if has_gpus(request.accelerator):
        # With no GPU in sight any arch will load, and every CUDA builds 8.0.
        cuda = parse_version(node.environment.cuda)
        archs = sorted({buildable_for(cuda, gpu) or gpu for gpu in node.gpus}) or [Arch(8, 0)]
    return BuildRequest(
        ops=ops,
        targets=(Target(node.cpu_level, tuple(archs)),),
        accelerator=request.accelerator,
        toolchain="managed" if obstacle is Obstacle.SYMBOLS else "auto",
        python=node.environment.python,
    )


def alike_stacks(stack: Stack, cache: Cache) -> list[str]:
    """Return the cache's keys, the nearest first. A key starts with its Python and torch, so alike keys are near."""

    def likeness(key: str) -> tuple[bool, float]:
        return key == stack.key, difflib.SequenceMatcher(None, stack.key[:-12], key[:-12]).ratio()

    return sorted(cache.stacks(), key=likeness, reverse=True)


def _in_other_stacks(op: str, provider: Provider, cache: Cache) -> list[Artifact]:
    for key in alike_stacks(provider.stack, cache)[:_STACKS_TO_TRY]:
        with suppress(CorruptError):
            if artifacts := cache.index(key, op).artifacts:
                return artifacts
    return []


def _program(builder_python: str | None) -> str:
    """Return the words that start a dsprebuild which can build, if this environment knows of one."""
    if builder_python:
        return shlex.join([builder_python, "-m", "dsprebuild"])
    return "dsprebuild" if shutil.which("dsprebuild") else shlex.join([sys.executable, "-m", "dsprebuild"])
