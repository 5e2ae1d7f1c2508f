"""Fitting the advice to a running job, so that its one command also cures the misses that the job would meet next."""

from __future__ import annotations

from ..load.local import LocalOps
from ..model.ops import OpChoice
from ..model.selection import OpRequest
from ..providers.base import Provider
from ..providers.catalog import provider_of
from ..resolver.resolver import Miss, Resolver
from ..settings import variable_name
from ..text import count
from .advice import Advice
from .origin import advise

_COMMAND = "COMMAND"  # A job's own command line may hold a token, so it is never printed.


def advise_job(resolver: Resolver, miss: Miss) -> Advice:
    advice, op = advise(resolver, miss), miss.request.op
    provider, request = provider_of(resolver.environment, op), advice.request
    kind, reason, verb, postscript = provider.kind, advice.reason, advice.verb, []
    if kind.is_recorded(op):
        request, verb = request._replace(ops=OpChoice(), accelerator="", record=(_COMMAND,)), "build"
        reason = reason if advice.is_untrusted else _other_recordings(resolver, op) or reason
        postscript.append(f"{_COMMAND} stands for the command that starts your job.")
    else:
        ops = OpChoice.of(op) if kind.is_optional else _ops_of_job(resolver, provider, miss.request)
        request = request._replace(ops=ops)
    if resolver.settings.on_miss != "jit":
        postscript.append(f"Or set {variable_name(kind.miss_setting)}=jit, and the job compiles what is missing.")
    return advice._replace(request=request, reason=reason, verb=verb, postscript=" ".join(postscript))


def _ops_of_job(resolver: Resolver, provider: Provider, request: OpRequest) -> OpChoice:
    installed, default_ops = (
        LocalOps(resolver.environment).names(provider.kind),
        provider.default_ops(request.accelerator),
    )
    wanted = {*default_ops, *resolver.cache.ops(provider.stack.key)}
    ops = {request.op, *wanted.intersection(provider.available_ops(request.accelerator))}
    # With no ops named, `build` takes the default set, and `fix` the ops that are installed.
    is_implied = request.op in installed if installed else ops.issubset(default_ops)
    return OpChoice() if is_implied else OpChoice.of(*sorted(ops))


def _other_recordings(resolver: Resolver, op: str) -> str:
    """Return the reason for a miss if the cache has the op's name only with other digests."""
    listed, name = resolver.cache.ops(resolver.environment.key_of(op)), op.rpartition("_")[0]
    others = [each for each in listed if each.rpartition("_")[0] == name]
    if op in listed or not others:
        return ""
    return f"the cache has {count(len(others), 'build')} of {name}, from other sources or flags, or by 0.2.0"
