"""Installing a bundle where there is no network. The environment is changed only if all of the ops fit it."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..cache.contents import wheel_metadata
from ..cache.pins import best_of_each_project
from ..errors import MissError
from ..installer.packages import install_packages, lacking_for
from ..installer.programs import Installer
from ..installer.wheels import download_checked, unwanted_projects
from ..lookups import required_records
from ..misses.advice import Advice
from ..misses.explain import explain
from ..model import HOOK_PROJECT
from ..model.ops import OpChoice
from ..model.providers import kind_of
from ..model.request import BuildRequest
from ..model.wheel import Record
from ..node.environment import Environment
from ..providers.catalog import available_ops, unasked_ops
from ..resolver.packages import published_packages, why_misfit
from ..resolver.records import records_for
from ..resolver.resolver import Resolver
from .label import FOLDER, Label, pip_in

# Older releases of DeepSpeed can't be imported with the newest of these, and a build has to import it.
_ALSO_DESCRIBED = ("numpy", "pydantic", "setuptools")


class Installed(NamedTuple):
    records: list[Record]
    removed: list[str]  # the op wheels that were outdated or revoked
    undo: str  # a shell command


def ops_to_install(label: Label, environment: Environment, accelerator: str, choice: OpChoice | None) -> list[str]:
    """Return the chosen ops, or else the bundle's, less those that another release of DeepSpeed has no use for."""
    available = available_ops(environment, accelerator)
    optional = [provider for provider in environment.providers if provider.is_optional]
    offered = [op for op in label.ops if op in available or kind_of(op) in optional]
    wanted = choice.names if choice and not choice.is_everything else offered or label.ops
    return sorted({*wanted, *unasked_ops(environment, accelerator)}) if wanted else []


def packages_to_install(label: Label, resolver: Resolver, request: BuildRequest) -> list[Record]:
    """Return the bundle's packages. Raise unless each fits this torch and the request's hardware."""
    records = [record for record in published_packages(resolver) if record.artifact.id in label.packages]
    misfits = [
        f"{each.wheel.project}: {reason}"
        for each in records
        if (reason := why_misfit(each.artifact, resolver.node, request))
    ]
    if len(records) < len(label.packages):
        misfits.append(f"it lacks them for {resolver.environment}")
    if misfits:
        cause = f"Nothing was installed, because the bundle's packages do not fit ({'; '.join(misfits)})."
        raise MissError(cause, fix="Outside, build them for this environment and its GPUs, and make the bundle again.")
    return records


def install_bundle(
    bundle: Path,
    label: Label,
    resolvers: Sequence[Resolver],
    accelerator: str,
    ops: Sequence[str],
    packages: list[Record],
) -> Installed:
    """The resolvers' cache is the bundle. Every hardware variant is installed, since nodes share an environment."""
    resolver = resolvers[0]
    environment = resolver.environment
    if misses := misses_in_cache(resolvers, accelerator, ops):
        raise MissError(
            f"Nothing was installed, because the bundle lacks ops for {misses[0].node}:{reasons(misses)}"
            + _what_to_run_outside(label, resolver, ops, misses)
        )
    records = best_of_each_project(required_records(resolver, accelerator, ops, any_hardware=True))
    projects = [record.wheel.project for record in records]
    removed = [project for project in unwanted_projects(resolver) if project not in projects]
    # A mirror in pip's settings would be tried in vain, even with --no-index.
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": (bundle / FOLDER).as_uri()}
    installer = Installer(pip_in(bundle / FOLDER, environment.python), variables=offline)
    with tempfile.TemporaryDirectory(prefix="dsprebuild-bundle-") as scratch:
        wheels = [download_checked(resolver.cache, record, Path(scratch)) for record in records]
        hook = next(name.split("-")[1] for name in label.wheels if name.startswith(f"{HOOK_PROJECT}-"))
        # A site's wheel stays, since the environment's trusted keys would go with it.
        installer.install([f"{HOOK_PROJECT}=={environment.site_wheel or hook}", *wheels])
        if packages:
            files = [download_checked(resolver.cache, each, Path(scratch)) for each in packages]
            install_packages(installer, environment, files, lacking_for(environment, map(wheel_metadata, files)))
    if removed:
        installer.remove(removed)
    projects += [record.wheel.project for record in packages]
    hooks = [] if environment.site_wheel else [HOOK_PROJECT]
    return Installed([*records, *packages], removed, shlex.join(installer.removal([*hooks, *projects])))


def _what_to_run_outside(label: Label, resolver: Resolver, ops: Sequence[str], misses: Sequence[Advice]) -> str:
    """Return the commands that make a bundle which fits. They are short, since they may have to be copied by hand."""
    environment = resolver.environment
    described = ["--requirements", "far.txt", "--python-version", environment.python_version]
    described += ["--machine", environment.machine]
    targets = tuple(dict.fromkeys(target for miss in misses for target in miss.request.targets))
    toolchain = "managed" if any(miss.request.toolchain == "managed" for miss in misses) else "auto"
    request = misses[0].request._replace(ops=OpChoice.of(*ops), targets=targets, toolchain=toolchain, python="")
    choice = ["--ops", ",".join(ops), "--accelerator", request.accelerator]
    lines = [
        "Outside, run these commands, and carry the bundle in again:",
        f"  printf '%s\\n' {shlex.join(_requirements(environment))} > far.txt",
        f"  {request.command(label.source)} {shlex.join(described)}",
        f"  {shlex.join(['dsprebuild', 'copy', label.source, label.destination, '--bundle', *choice, *described])}",
    ]
    if request.archs and not resolver.node.gpus:
        lines.append("No GPU is visible here, so --arch is a guess. Name your nodes' GPUs there.")
    return "\n".join(lines)


def _requirements(environment: Environment) -> Iterator[str]:
    providers = [each.imported_as for each in environment.providers]
    for package in dict.fromkeys(["torch", *providers, *_ALSO_DESCRIBED]):
        for folder in environment.package_folders(f"{package}-*.dist-info")[:1]:
            yield folder.stem.replace("-", "==")


def misses_in_cache(
    resolvers: Sequence[Resolver], accelerator: str, ops: Sequence[str], *, any_hardware: bool = False
) -> list[Advice]:
    """What the environment or this node has already does not count, since only the cache travels."""
    misses = [
        explain(resolver, miss)
        for resolver in resolvers
        for miss in records_for(resolver, accelerator, ops, any_hardware=any_hardware)[1]
    ]
    for miss in misses:
        if miss.is_untrusted or not miss.is_curable:
            raise miss.error()
    return misses


def reasons(misses: Iterable[Advice]) -> str:
    """Return a line for each op and reason."""
    return "".join(dict.fromkeys(f"\n  {miss.op}: {miss.reason}" for miss in misses)) + "\n"
