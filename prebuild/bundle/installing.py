"""Inside: check that a bundle's ops fit the environment, and only then install them and the hook."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..cache.contents import check_wheel
from ..cache.pins import best_of_each_project
from ..errors import MissError
from ..model.miss import Miss
from ..model.ops import OpChoice
from ..model.selection import OpRequest, identity_misfits
from ..model.wheel import HOOK_PROJECT, Record
from ..node.installation import Installation
from ..resolver.local import LocalOps
from ..resolver.lookups import records_for_any_hardware
from ..resolver.resolver import Resolver
from .fit import misses_in_cache, reasons
from .label import FOLDER, Label, python_version
from .pip import pip_in, run_pip

# Older releases of DeepSpeed can't be imported with the newest of these, and a build has to import it.
_ALSO_DESCRIBED = ("numpy", "pydantic", "setuptools")
_RUN_AGAIN = "Correct that, then run this command again."


class Installed(NamedTuple):
    records: list[Record]
    removed: list[str]  # the op wheels that were outdated or revoked
    undo: str  # a shell command


def ops_to_install(label: Label, installation: Installation, accelerator: str, choice: OpChoice | None) -> list[str]:
    """Return the chosen ops, or else the bundle's, less those that another release of DeepSpeed has no use for."""
    available = installation.available_ops(accelerator)
    offered = [op for op in label.ops if op in available or not installation.for_op(op).provider.is_primary]
    wanted = choice.names if choice and not choice.is_everything else offered or label.ops
    return sorted({*wanted, *installation.provider.unasked_ops(accelerator)})


def install_bundle(
    bundle: Path, label: Label, resolvers: Sequence[Resolver], accelerator: str, ops: Sequence[str]
) -> Installed:
    """The resolvers' cache is the bundle. Every hardware variant is installed, since nodes share an environment."""
    resolver = resolvers[0]
    installation = resolver.node.installation
    if misses := misses_in_cache(resolvers, accelerator, ops):
        raise MissError(
            f"Nothing was installed, because the bundle lacks ops for {misses[0].node}:{reasons(misses)}"
            + _what_to_run_outside(label, resolver, ops, misses)
        )
    records = best_of_each_project(records_for_any_hardware(resolver, accelerator, ops, must_exist=True))
    projects = [record.wheel.project for record in records]
    unwanted = {project for each in (resolver, *resolver.others) for project in _unwanted_wheels(each)}
    removed = sorted(unwanted.difference(projects))
    pip = pip_in(bundle / FOLDER, installation.python)
    # A mirror in pip's settings would be tried in vain, even with --no-index.
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": (bundle / FOLDER).as_uri()}
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as scratch:
        wheels = [Path(scratch, record.wheel.filename) for record in records]
        for record, wheel in zip(records, wheels):  # pip checks no signature, and takes whatever a wheel holds.
            resolver.cache.download(record.wheel, wheel)
            check_wheel(wheel, record.artifact)
        hook = next(name.split("-")[1] for name in label.wheels if name.startswith(f"{HOOK_PROJECT}-"))
        run_pip([*pip, "install", f"{HOOK_PROJECT}=={hook}", *wheels], _RUN_AGAIN, offline)
    if removed:
        run_pip([*pip, "uninstall", "--yes", *removed], _RUN_AGAIN, offline)
    return Installed(records, removed, shlex.join([*pip, "uninstall", "--yes", HOOK_PROJECT, *projects]))


def _unwanted_wheels(resolver: Resolver) -> Iterator[str]:
    node = resolver.node
    installed = LocalOps(node.installation, stores=[])
    for artifact in (each.artifact for op in installed.names() for each in installed.artifacts(op)):
        identity = artifact.manifest.identity
        is_outdated = any(identity_misfits(OpRequest(identity.op, identity.accelerator), node, identity))
        if is_outdated or artifact.id in resolver.cache.index(artifact.environment.key, artifact.op).revoked:
            yield artifact.project


def _what_to_run_outside(label: Label, resolver: Resolver, ops: Sequence[str], misses: Sequence[Miss]) -> str:
    """The environment is described in a few words, since they may have to be carried out on paper."""
    installation = resolver.node.installation
    far = ["--requirements", "far.txt", "--python-version", python_version(installation)]
    far += ["--machine", installation.environment.machine]
    targets = tuple(dict.fromkeys(target for miss in misses for target in miss.request.targets))
    toolchain = "managed" if any(miss.request.toolchain == "managed" for miss in misses) else "auto"
    request = misses[0].request._replace(ops=OpChoice.of(*ops), targets=targets, toolchain=toolchain, python="")
    choice = ["--ops", ",".join(ops), "--accelerator", request.accelerator]
    lines = [
        "Outside, run these commands, and carry the bundle in again:",
        f"  printf '%s\\n' {shlex.join(_requirements(installation))} > far.txt",
        f"  {request.command(label.source)} {shlex.join(far)}",
        f"  {shlex.join(['dsprebuild', 'copy', label.source, label.destination, '--bundle', *choice, *far])}",
    ]
    if request.archs and not resolver.node.gpus:
        lines.append("No GPU is visible here, so --arch is a guess. Name your nodes' GPUs there.")
    return "\n".join(lines)


def _requirements(installation: Installation) -> Iterator[str]:
    providers = [each.imported_as for each in (installation.provider, *installation.others)]
    for package in dict.fromkeys(["torch", *providers, *_ALSO_DESCRIBED]):
        for folder in installation.package_folders(f"{package}-*.dist-info")[:1]:
            yield folder.stem.replace("-", "==")
