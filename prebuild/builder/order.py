"""What `build` is asked to do, checked before any work."""

from typing import NamedTuple

from ..errors import UsageError
from ..model.gpu import Arch, why_cuda_cannot_build
from ..model.target import Target
from ..model.words import parse_version
from ..node.catalog import Request
from ..node.installation import Installation


class Order(NamedTuple):
    installation: Installation
    accelerator: str
    request: Request
    targets: tuple[Target, ...]
    toolchain: str = "auto"
    jobs: int | None = None
    workshop: str = ""  # builds of one environment take turns unless this differs

    @property
    def archs(self) -> list[Arch]:
        return sorted({arch for target in self.targets for arch in target.gpus})


def check_order(order: Order) -> None:
    order.installation.require_support(order.accelerator)
    environment = order.installation.environment
    for arch in order.archs:
        if reason := why_cuda_cannot_build(parse_version(environment.cuda), arch):
            raise UsageError(
                f"torch {environment.torch} uses CUDA {environment.cuda}, and {reason}. "
                "Leave that arch out, or use a torch that was built with such a CUDA."
            )
