"""This module gets a package's source, and what its `setup.py` imports. It runs none of the package's code."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from packaging.requirements import InvalidRequirement, Requirement

from ...cache.storage.location import without_credentials
from ...errors import BuildError, DsprebuildError, needing_extra
from ...installer.programs import find_installer, pip_settings
from ...messages import say
from ...model.document import fingerprint
from ...model.package import Spec
from ...node.environment import Environment
from ...providers.package.known import known
from ...resolver.packages import digest_of, is_leftover
from ...settings import Settings
from ...settings.textfile import read_toml
from ...settings.values import YES
from ...versions import parse_version
from ..build_folder import is_out_of_room
from ..tool_folders import ToolFolders

_ALWAYS_IMPORTED = ("setuptools", "wheel", "packaging", "psutil", "ninja")
_ONLY_SETUPTOOLS = "Only packages that compile with setuptools can be built."
_VARIABLES = {"cert": "SSL_CERT_FILE", "proxy": "ALL_PROXY"}  # for pip's settings of these names


class Source(NamedTuple):
    folder: Path
    digest: str
    subdirectory: str = ""  # An address may name one, whose setup.py may use the files around it.

    @property
    def project(self) -> Path:
        return self.folder / self.subdirectory


def fetch_source(spec: Spec, environment: Environment, scratch: Path) -> Source:
    """Put the source into the empty folder `scratch`, where no edit during the build can reach it."""
    if address := known(spec.name).address:
        raise BuildError(f"the index's {spec.name} is another project.", fix=f"Name its source: --package {address}")
    if spec.source == spec.name and os.path.isfile(f"{spec.name}/setup.py"):
        fix = f"Write ./{spec.name} for the folder, or {spec.name}==VERSION for the index's release."
        raise BuildError("that is a folder here, and may be a stranger's project on the index.", fix=fix)
    try:
        if spec.path and spec.path.is_dir():
            copy_source(spec.path, scratch / "source")
            source = Source(scratch / "source", digest_of(scratch / "source"))
        else:
            source = _download(spec, environment, scratch)
    except DsprebuildError:
        raise
    except Exception as error:  # Each of unearth's releases has errors of its own, and those of its HTTP client.
        if is_out_of_room(error):
            raise
        text = " ".join(map(without_credentials, str(error).split()))[:300]
        raise BuildError(f"its source cannot be had: {text}.", fix="Check the spec, and pip's settings.") from None
    if not (source.project / "setup.py").is_file():
        raise BuildError("its source has no setup.py.", fix=_ONLY_SETUPTOOLS)
    return source


def copy_source(source: Path, destination: Path) -> None:
    # setuptools takes an sdist's data files from the list in its egg-info.
    kept = list(source.glob("**/*.egg-info")) if (source / "PKG-INFO").is_file() else []

    def left_out(parent: str, names: list[str]) -> list[str]:
        paths = [Path(parent, name) for name in names if Path(parent, name) not in kept]
        return [path.name for path in paths if not path.is_file() and (not path.is_dir() or is_leftover(path, source))]

    shutil.copytree(source, destination, ignore=left_out)
    for folder, _, names in os.walk(destination):  # A setup.py writes beside itself, and the source may be read-only.
        for path in (folder, *(os.path.join(folder, name) for name in names)):
            os.chmod(path, os.stat(path).st_mode | 0o200)


def _download(spec: Spec, environment: Environment, scratch: Path) -> Source:
    """pip is of no use here, because even `pip download` runs the package's `setup.py`."""
    with needing_extra("build", "--package"):
        import unearth

    settings = pip_settings() if find_spec("pip") else {}  # `fix` may run in an environment of uv's.
    default_index = unearth.PackageFinder().sources[0]["url"]
    indexes = [settings.get("index-url", default_index), *settings.get("extra-index-url", "").split()]
    finder = unearth.PackageFinder(
        index_urls=indexes,
        find_links=[each for each in settings.get("find-links", "").split() if "://" in each or os.path.exists(each)],
        trusted_hosts=settings.get("trusted-host", "").split(),
        target_python=unearth.TargetPython(parse_version(environment.python_version)),
        no_binary=[":all:"],
    )
    if settings.get("no-index", "").lower() in YES:
        del finder.sources[: len(indexes)]
    with patch.dict(os.environ, {_VARIABLES[name]: value for name, value in settings.items() if name in _VARIABLES}):
        if not spec.requirement:
            link = unearth.Link.from_path(spec.path) if spec.path else unearth.Link(spec.source)
        elif best := finder.find_best_match(spec.requirement).best:
            link = best.link
            say(f"Getting {link.filename}.")
        else:
            raise BuildError("pip's indexes offer no source of it.", fix="Check its version, and pip's settings.")
        os.umask(mask := os.umask(0o077))
        try:
            project = finder.download_and_unpack(link, scratch / "source", scratch)
        finally:
            os.umask(mask)  # unearth sets it to 0 when it unpacks a program, and then anyone could edit what we write.
    archive = link.file_path if link.is_file else scratch / link.filename
    folder = archive if link.is_file and not link.is_vcs and archive.is_dir() else scratch / "source"
    digest, subdirectory = digest_of(folder if link.is_vcs else archive), os.path.relpath(project, folder)
    if subdirectory.startswith(".."):
        raise BuildError("its subdirectory is outside its source.", fix="Correct the address.")
    if subdirectory == ".":
        return Source(folder, digest)
    return Source(folder, fingerprint([digest, subdirectory], 64), subdirectory)


def setup_tools(source: Source, environment: Environment, settings: Settings) -> list[Path]:
    """Return folders with what `setup.py` imports and the environment lacks, which stays as it is."""
    path = list(map(str, environment.path))
    wanted = _build_requirements(source.project)  # One name may stand twice, with other markers.
    if not (lacking := sorted({str(each) for each in wanted if not any(distributions(name=each.name, path=path))})):
        return []

    def install(folder: Path) -> None:
        folder.mkdir()  # The markers may leave nothing to install.
        find_installer(environment).install(["--target", folder, "--only-binary", ":all:", *lacking])

    name = f"setup-tools-{environment.abi}-{fingerprint(lacking, 8)}"
    return [ToolFolders(settings).once(name, f"{', '.join(lacking)} from pip's index", install)]


def _build_requirements(folder: Path) -> Iterator[Requirement]:
    file = folder / "pyproject.toml"
    table = read_toml(file).get("build-system", {}) if file.is_file() else {}
    try:
        listed = [Requirement(text) for text in (*_ALWAYS_IMPORTED, *table.get("requires", ()))]
        backend = table.get("build-backend", "setuptools").partition(".")[0]
    except (AttributeError, TypeError, InvalidRequirement):
        raise BuildError("its pyproject.toml has a wrong [build-system].", fix="Correct its `requires`.") from None
    if backend != "setuptools":  # pip would not run its setup.py as we do, if at all.
        raise BuildError(f"its pyproject.toml has it built by {backend[:80]}.", fix=_ONLY_SETUPTOOLS)
    return (each for each in listed if not each.url)
