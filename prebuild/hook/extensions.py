"""What the hook does under `--record`, and when another provider than DeepSpeed misses. Warm jobs never import it."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from ..errors import MissError
from ..model.document import Document
from ..model.miss import Miss
from ..model.ops import OpChoice
from ..model.selection import OpRequest
from ..model.words import count
from ..providers.recording import Question, ask
from ..resolver.resolver import Resolver
from ..store.store import LocalArtifact

# The children of torchrun, DeepSpeed's launcher, multiprocessing and torch.compile are started with one of these.
_LAUNCHED = re.compile(rb"TORCHELASTIC_RUN_ID=|\bCROSS_RANK=|from multiprocessing\.\w+ import|/compile_worker/")


def question_for(resolver: Resolver, request: OpRequest, call: Document | None) -> Question:
    return Question(sys.executable, resolver.node.environment.provider, request.op, request.accelerator, call)


def obtain_recorded(resolver: Resolver, request: OpRequest, call: Document | None) -> LocalArtifact:
    """The builder is asked even if this node has the op, since other targets may lack it."""
    ask(question := question_for(resolver, request, call))
    try:
        return resolver.obtain(request)
    except MissError as error:
        if not (error.miss and error.miss.is_curable):
            raise
        [here] = error.miss.request.targets
    archs = [str(arch) for arch in here.gpus] if resolver.node.gpus else []
    ask(question._replace(cpu_level=here.cpu_level, archs=archs))
    return resolver.obtain(request)


def with_its_cure(miss: Miss, resolver: Resolver) -> Miss:
    """Return the miss with the command that builds an op of this provider."""
    provider = resolver.node.installation.provider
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
    process = os.getpid()
    with suppress(OSError):
        while _LAUNCHED.search(_about(process, "environ") + _about(process, "cmdline")):
            process = int(_about(process, "stat").rpartition(b")")[2].split()[1])
        if os.path.samefile(f"/proc/{process}/exe", "/proc/self/exe"):
            return (sys.executable, *map(os.fsdecode, _about(process, "cmdline").split(b"\0")[1:-1]))
    return (sys.executable, *sys.argv)


def _about(process: int, file: str) -> bytes:
    return Path(f"/proc/{process}/{file}").read_bytes()
