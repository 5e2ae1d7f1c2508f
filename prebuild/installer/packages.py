"""Installing a package's whole wheel, so that no other package changes its version."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from email.parser import BytesHeaderParser
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..cache.contents import wheel_metadata
from ..errors import DsprebuildError
from ..messages import say
from ..node.environment import Environment
from .programs import Installer


def versions_in(environment: Environment) -> dict[str, str]:
    found = reversed(list(distributions(path=list(map(str, environment.path)))))  # The first on the path counts.
    return {canonicalize_name(each.metadata["Name"] or ""): each.version for each in found if each.version}


def install_packages(
    installer: Installer, environment: Environment, wheels: Sequence[Path], pins: Sequence[str] = ()
) -> None:
    """Install the wheels, by `pins` if given, and then those of their requirements that are lacking, as wheels."""
    installer.install(["--no-deps", *(pins or wheels)])
    installed = versions_in(environment)
    texts = [
        text
        for wheel in wheels
        for text in BytesHeaderParser().parsebytes(wheel_metadata(wheel)).get_all("Requires-Dist", [])
    ]
    required = [each for each in map(Requirement, texts) if "extra" not in str(each.marker)]
    if not (lacking := sorted({str(each) for each in required if canonicalize_name(each.name) not in installed})):
        return
    with tempfile.NamedTemporaryFile("w", prefix="dsprebuild-", suffix=".txt") as constraints:
        constraints.write("".join(f"{name}=={version}\n" for name, version in installed.items() if name))
        constraints.flush()
        try:
            installer.install(["--only-binary", ":all:", "--constraint", Path(constraints.name).as_uri(), *lacking])
        except DsprebuildError as error:
            say(f"Warning: these are required too, and could not be added: {', '.join(lacking)}. {error.cause}")
