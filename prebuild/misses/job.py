"""Fitting the advice to a running job, whose user gets one short command."""

from __future__ import annotations

import os
import shlex
import shutil

from ..model.ops import OpChoice
from ..model.providers import kind_of
from ..resolver.resolver import Miss, Resolver
from ..settings import variable_name
from ..text import count
from .advice import Advice
from .explain import explain


def advise_job(resolver: Resolver, miss: Miss) -> Advice:
    advice, op, settings = explain(resolver, miss), miss.request.op, resolver.settings
    kind, postscript = kind_of(op), [advice.postscript] if advice.postscript else []
    if not kind.is_recorded(op):
        advice = _for_user(resolver, advice)
    elif not advice.is_untrusted:
        advice = advice._replace(reason=_other_recordings(resolver, op) or advice.reason)
    if settings.on_miss != "jit" and shutil.which(os.environ.get("CXX") or "c++"):
        postscript.append(f"Or set {variable_name(kind.miss_setting)}=jit, and the job compiles what is missing.")
    return advice._replace(postscript=" ".join(postscript))


def _for_user(resolver: Resolver, advice: Advice) -> Advice:
    """Advise `fix`, which works out the rest. Where that could not sign, the build is left to a holder of the key."""
    settings, environment, request = resolver.settings, resolver.environment, advice.request
    if not advice.is_curable or advice.is_untrusted or advice.revoke_first:
        return advice
    if settings.trusted_keys and not settings.signing_key:
        return advice._replace(lead="Only signed ops load here. Unless a worker builds it, ask a key's holder to run")
    is_implied = request.archs or not environment.cuda  # Only a CUDA torch that runs without a GPU has to say so.
    node = request._replace(ops=OpChoice(), accelerator="" if is_implied else request.accelerator, python="")
    cache = advice.cache if settings.origins.get("cache") == variable_name("cache") else ""
    command = node.command(cache, _program_of(environment.python), ("fix", "--missed", advice.op))
    guess = " (no GPU is visible, so --arch is a guess)" if request.archs and not resolver.node.gpus else ""
    return advice._replace(lead=f"Run this{guess}", command=command)


def _program_of(python: str) -> str:
    """Return the words that start the dsprebuild of this very environment."""
    script = os.path.join(os.path.dirname(python), "dsprebuild")
    if shutil.which("dsprebuild") == script:
        return "dsprebuild"
    return shlex.quote(script) if os.path.exists(script) else shlex.join([python, "-m", "dsprebuild"])


def _other_recordings(resolver: Resolver, op: str) -> str:
    """Return the reason for a miss if the cache has the op's name only with other digests."""
    listed, name = resolver.cache.ops(resolver.environment.key_of(op)), op.rpartition("_")[0]
    others = [each for each in listed if each.rpartition("_")[0] == name]
    if op in listed or not others:
        return ""
    return f"the cache has {count(len(others), 'build')} of {name}, from other sources or flags, or by 0.2.0"
