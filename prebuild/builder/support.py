"""Before any work starts, this module checks that a build request can be carried out at all."""

from __future__ import annotations

from ..accelerators.cuda.archs import buildable_for, why_cuda_cannot_build
from ..errors import UsageError
from ..model.cpu import require_levels_of
from ..model.request import BuildRequest
from ..node.environment import Environment
from ..providers.catalog import default_ops, provider_of
from ..versions import parse_version


def check_request(environment: Environment, request: BuildRequest) -> None:
    environment.require_support(request.accelerator)
    for op in request.ops.names:
        provider_of(environment, op).require_support()
    require_levels_of(environment.machine, request.cpu_levels)
    cuda = parse_version(environment.cuda)
    for arch in request.archs:
        if reason := why_cuda_cannot_build(cuda, arch):
            other = buildable_for(cuda, arch)
            fix = f"Build arch {other}, whose code runs there" if other else "Leave that arch out"
            raise UsageError(
                f"torch {environment.torch_version} uses CUDA {environment.cuda}, and {reason}.",
                fix=f"{fix}, or use a torch that was built with such a CUDA.",
            )


def required_ops(environment: Environment, request: BuildRequest) -> set[str]:
    """Return the ops whose loss for a curable reason fails the build, because jobs would miss them later."""
    return {*request.ops.named, *default_ops(environment, request.accelerator)}
