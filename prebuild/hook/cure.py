"""Finding the command that cures a running job's miss."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from ..model.miss import Miss
from ..model.ops import OpChoice
from ..model.words import count
from ..resolver.explain import for_whole_job
from ..resolver.resolver import Resolver

# The children of torchrun, DeepSpeed's launcher, multiprocessing and torch.compile are started with one of these.
_LAUNCHED = re.compile(rb"TORCHELASTIC_RUN_ID=|\bCROSS_RANK=|from multiprocessing\.\w+ import|/compile_worker/")


def with_cure(resolver: Resolver, miss: Miss) -> Miss:
    provider = resolver.node.installation.provider
    if provider.is_primary:
        return for_whole_job(miss, resolver.node, resolver.cache)
    way_out = "Or set DSPREBUILD_ON_EXTENSION_MISS=jit, and the job compiles it." * (resolver.settings.on_miss != "jit")
    if not provider.is_recorded(miss.op):
        return miss._replace(request=miss.request._replace(ops=OpChoice.of(miss.op)), way_out=way_out)
    listed, name = resolver.cache.ops(resolver.node.environment.key), miss.op.rpartition("_")[0]
    others = [op for op in listed if op.rpartition("_")[0] == name]
    if others and miss.op not in listed and not miss.is_untrusted:
        reason = f"the cache has {count(len(others), 'build')} of {name}, from other sources, headers or flags"
        miss = miss._replace(reason=reason)
    request = miss.request._replace(ops=OpChoice(), accelerator="", record=_job_command())
    return miss._replace(request=request, verb="build", way_out=way_out)


def _job_command() -> tuple[str, ...]:
    """A rank or a worker can't start without the process that launched it, so the command is that one's."""
    if "ipykernel.kernelapp" in sys.modules:  # A notebook's kernel, started again, would run no cell.
        return ("jupyter", "execute", os.environ.get("JPY_SESSION_NAME") or "NOTEBOOK.ipynb")
    process = os.getpid()
    with suppress(OSError):
        while _LAUNCHED.search(_about(process, "environ") + _about(process, "cmdline")):
            process = int(_about(process, "stat").rpartition(b")")[2].split()[1])
        if os.path.samefile(f"/proc/{process}/exe", "/proc/self/exe"):
            return (sys.executable, *map(os.fsdecode, _about(process, "cmdline").split(b"\0")[1:-1]))
    return (sys.executable, *sys.argv)


def _about(process: int, file: str) -> bytes:
    return Path(f"/proc/{process}/{file}").read_bytes()
