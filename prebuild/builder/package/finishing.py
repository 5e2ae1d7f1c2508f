"""A package's linked binaries are audited and imported here, and its wheel gets our version and torch's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from email.parser import HeaderParser
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ...accelerators.arch import each_once
from ...errors import BuildError
from ...formats import BLANK_ID, OP_PATTERN
from ...model import HOOK_PROJECT
from ...model.manifest import Manifest, Requirements
from ...model.package import op_of
from ...node.environment import Environment
from ...node.facts import Node
from ...node.scripts import run_script
from ...resolver.packages import DRIVER_LIBRARY
from ..audit import audit, read_binary
from ..checks import CHECK_SCRIPT, variables_for_checks
from ..packing import File, wheel_text
from ..toolchain import Toolchain
from .capture import Captured

# torch pins the Triton that it works with, so a package's own wish could only make an installer change one of them.
_LEFT_TO_TORCH = ("torch", "triton", "pytorch-triton")


def release_of(captured: Captured) -> tuple[str, str]:
    """Return the package's name, and its version without a local part."""
    metadata = HeaderParser().parsestr(next(captured.folder.glob("*.dist-info/METADATA")).read_text("utf-8"))
    name, version = canonicalize_name(metadata["Name"]), Version(metadata["Version"])
    if name.startswith(HOOK_PROJECT) or not re.fullmatch(OP_PATTERN, op_of(name)) or version.epoch:
        raise BuildError(f"a cache cannot hold a package with the name and version {name[:80]} {version}.")
    return name, version.public


def audit_all(captured: Captured, cpu_level: int | None, toolchain: Toolchain, host: Node) -> Requirements:
    """Return what the binaries require together, less the libraries that they bring."""
    nvcc, is_managed = toolchain.toolkit.version if toolchain.toolkit else (), toolchain.compiler.is_managed
    found = []
    for name, link in captured.binaries.items():
        archs = each_once([arch for step in link.walk() for arch in step.archs])
        try:
            found.append(audit(captured.folder / name, (), archs, cpu_level, nvcc, host, must_be_portable=is_managed))
        except BuildError as error:
            raise BuildError(f"{name} failed its audit: {error}") from None
    own = {os.path.basename(name) for name in captured.binaries}
    return Requirements(
        cpu_level=cpu_level,
        cubins=tuple(sorted({arch for each in found for arch in each.cubins})),
        ptx=tuple(sorted({arch for each in found for arch in each.ptx})),
        ptx_cuda=max(each.ptx_cuda for each in found),
        libraries=tuple(sorted({name for each in found for name in each.libraries} - own)),
        symbols=dict(sorted(pair for each in found for pair in each.symbols.items())),
    )


def import_all(captured: Captured, environment: Environment, driver_stub: Path | None) -> None:
    """Load each binary in a process of its own, with nothing but torch, as the package will when it is installed."""
    subjects = []
    for name in captured.binaries:
        file, module = captured.folder / name, name.partition(".")[0].replace("/", ".")
        is_module = f"PyInit_{module.rpartition('.')[2]}\0".encode() in file.read_bytes()
        needs_driver = driver_stub and DRIVER_LIBRARY in read_binary(file).needed
        libraries = [str(driver_stub)] if needs_driver else []
        subject = {"op": name, "file": str(file), "module": module if is_module else "", "libraries": libraries}
        subjects.append({**subject, "loads_first": [], "run": False})
    variables = {**variables_for_checks(), "PATH": "", "PYTHONDONTWRITEBYTECODE": "1"}
    variables["PYTHONPATH"] = ":".join(filter(None, [str(captured.folder), variables.get("PYTHONPATH")]))
    for name, answer in zip(captured.binaries, run_script(environment.python, CHECK_SCRIPT, subjects, variables)):
        if answer["error"]:
            raise BuildError(f"{name} cannot be imported: {answer['error'].replace(f'{captured.folder}/', '')}")


def files_of(captured: Captured, manifest: Manifest, environment: Environment) -> dict[str, File]:
    """Return the wheel's files. Where they name the artifact's id, which is a digest of them, it is blank."""
    filename = manifest.identity.stack.format.wheel_filename(manifest.to_json(), BLANK_ID)
    project, version, _ = filename.split("-", 2)
    files = {}
    for name in filter(None, [*captured.binaries, *captured.others]):
        renamed = re.sub(r"^[^/]+(\.dist-info|\.data)/", rf"{project}-{version}\1/", name)
        files[renamed] = File((captured.folder / name).read_bytes(), os.access(captured.folder / name, os.X_OK))
    info = f"{project}-{version}.dist-info"
    head, _, body = files[f"{info}/METADATA"].data.decode().partition("\n\n")
    lines = [*_kept_headers(head), f"Version: {version}", *_requiring_torch(environment)]
    return {
        **files,
        f"{info}/METADATA": File("\n".join([*lines, "", body]).encode()),
        f"{info}/WHEEL": File(wheel_text(filename).encode()),
    }


def _kept_headers(head: str) -> Iterator[str]:
    for line in head.rstrip("\n").split("\n"):
        field, _, value = line.partition(": ")
        is_left = field == "Requires-Dist" and canonicalize_name(Requirement(value).name) in _LEFT_TO_TORCH
        if field != "Version" and not is_left:
            yield line


def _requiring_torch(environment: Environment) -> list[str]:
    """This holds an installer to the environment's torch while it adds the package's other requirements."""
    found = distributions(name="torch", path=[str(environment.torch.parent)])
    return [f"Requires-Dist: torch=={each.version}" for each in found][:1]
