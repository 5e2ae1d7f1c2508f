"""Before any work starts, this module checks that a build request can be carried out at all."""

from __future__ import annotations

from ..errors import UsageError
from ..model.cpu import require_levels_of
from ..model.gpu import buildable_for, why_cuda_cannot_build
from ..model.request import BuildRequest
from ..node.environment import Environment
from ..versions import parse_version


def check_request(environment: Environment, request: BuildRequest) -> None:
    environment.require_support(request.accelerator)
    stack = environment.stack
    require_levels_of(stack.machine, request.cpu_levels)
    cuda = parse_version(stack.cuda)
    for arch in request.archs:
        if reason := why_cuda_cannot_build(cuda, arch):
            other = buildable_for(cuda, arch)
            fix = f"Build arch {other}, whose code runs there" if other else "Leave that arch out"
            raise UsageError(
                f"torch {stack.torch} uses CUDA {stack.cuda}, and {reason}.",
                fix=f"{fix}, or use a torch that was built with such a CUDA.",
            )


def required_ops(environment: Environment, request: BuildRequest) -> set[str]:
    """Return the ops whose loss for a curable reason fails the build, because jobs would miss them later."""
    return {*request.ops.named, *environment.provider.default_ops(request.accelerator)}
