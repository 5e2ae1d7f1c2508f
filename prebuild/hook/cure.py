"""Finding the command that cures a running job's miss."""

from __future__ import annotations

from ..misses.advice import Miss
from ..misses.explain import for_whole_job
from ..model.ops import OpChoice
from ..resolver.resolver import Resolver
from ..text import count

_COMMAND = "COMMAND"  # A job's own command line may hold a token, so it is never printed.


def with_cure(resolver: Resolver, miss: Miss) -> Miss:
    provider = resolver.node.environment.provider
    if provider.is_primary:
        return for_whole_job(miss, resolver.node, resolver.cache)
    way_out = "Or set DSPREBUILD_ON_EXTENSION_MISS=jit, and the job compiles it." * (resolver.settings.on_miss != "jit")
    if not provider.is_recorded(miss.op):
        return miss._replace(request=miss.request._replace(ops=OpChoice.of(miss.op)), way_out=way_out)
    listed, name = resolver.cache.ops(resolver.node.stack.key), miss.op.rpartition("_")[0]
    others = [op for op in listed if op.rpartition("_")[0] == name]
    if others and miss.op not in listed and not miss.is_untrusted:
        reason = f"the cache has {count(len(others), 'build')} of {name}, from other sources or flags, or by 0.2.0"
        miss = miss._replace(reason=reason)
    request = miss.request._replace(ops=OpChoice(), accelerator="", record=(_COMMAND,))
    legend = f"{_COMMAND} stands for the command that starts your job."
    return miss._replace(request=request, verb="build", way_out=f"{legend} {way_out}".rstrip())
