"""The check-up of this node and environment. It changes nothing, and shows no secret."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...cache.storage.location import without_credentials
from ...errors import DsprebuildError
from ...node.environment import Environment, lacking
from ...node.facts import Node
from ...node.finding import find_environment
from ...providers.catalog import require_support, required_providers
from ...resolver.packages import installed_packages
from ...settings import load_settings
from . import connection, filesystems, jobs
from .finding import RUN_FIX, Finding, Level, problem


class Checkup(NamedTuple):
    settings: list[tuple[str, str, str]]  # Each is a name, a value and its origin.
    findings: list[Finding]

    @property
    def is_healthy(self) -> bool:
        return all(finding.level is not Level.PROBLEM for finding in self.findings)


def check_up(python: str | None, **flags: object) -> Checkup:
    """Run all checks. A fault in one place is a finding, and those that don't depend on it still run."""
    findings, environment, accelerator = [], None, ""
    try:
        probed = find_environment(python)
        if not _uses_hook(probed) and not any(installed_packages(probed)):  # This is hardly the training environment.
            raise lacking(probed.python, "deepspeed")
        accelerator = probed.default_accelerator
        require_support(probed, accelerator)
        environment = probed
        text = f"{probed} ({probed.python}); {accelerator} accelerator, {Node(probed).hardware(accelerator)}"
        findings.append(Finding("environment", Level.OK, text))
    except DsprebuildError as error:
        findings.append(problem("environment", error))
    try:
        prefix, path = (environment.prefix, environment.path) if environment else (Path(sys.prefix), ())
        settings = load_settings(prefix, path, **flags)
    except DsprebuildError as error:
        return Checkup([], [*findings, problem("settings", error)])  # Other checks would judge the wrong cache.

    checks = {"settings": connection.check_variables(settings), "cache": connection.check_cache(settings)}
    if environment:
        if _uses_hook(environment):
            checks["hook"] = jobs.check_hook(environment, settings)
        checks["site"] = connection.check_site(environment, settings)
        checks["ops"] = jobs.check_ops(environment, settings, accelerator)
        checks["extensions"] = jobs.check_extensions(environment, settings, accelerator)
        checks["packages"] = jobs.check_packages(environment, settings)
        checks["libstdc++"] = jobs.check_libstdcxx(environment)
        checks["building"] = jobs.check_toolchain(environment, settings, accelerator)
    checks["store"] = filesystems.check_store(settings)
    checks["JIT locks"] = filesystems.check_jit_locks()
    checks["Triton"] = filesystems.check_triton()
    checks["audit log"] = filesystems.check_audit_log(settings)
    for topic, check in checks.items():
        findings += [found for found in _guarded(topic, check) if found[1:] not in [seen[1:] for seen in findings]]
    return Checkup(connection.shown_settings(settings), _in_order(findings, python, flags.get("cache")))


def _uses_hook(environment: Environment) -> bool:
    return environment.has_hook or bool(required_providers(environment))


def _in_order(findings: list[Finding], python: str | None, cache: object) -> list[Finding]:
    """Put the worst first. Those that `fix` cures get one and the same command, and lead among their equals."""
    ops = ",".join(op for finding in findings for op in finding.ops)
    flags = {"--ops": ops, "--python": python, "--cache": cache and without_credentials(str(cache))}
    words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    fix = f"Run `{shlex.join(['dsprebuild', 'fix', *words])}`."
    ranked = sorted(findings, key=lambda each: (-list(Level).index(each.level), each.fix != RUN_FIX))
    return [each._replace(fix=fix) if each.fix == RUN_FIX else each for each in ranked]


def _guarded(topic: str, check: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from check
    except DsprebuildError as error:
        yield problem(topic, error)
    except OSError as error:
        yield Finding(topic, Level.WARNING, f"could not be checked: {error}", "Check the rights of that path.")
