"""What the hook does under `build --record`: it asks the recorder for each op, and loads what was built."""

from __future__ import annotations

import sys

from ..errors import MissError
from ..load.store import LocalArtifact
from ..model.document import Document
from ..model.selection import OpRequest
from ..providers.recording import Question, ask
from ..resolver.resolver import Resolver


def question_for(resolver: Resolver, request: OpRequest, call: Document | None) -> Question:
    return Question(sys.executable, resolver.node.stack.provider, request.op, request.accelerator, call)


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
