"""The check-up of this node and environment. It changes nothing, and shows no secret."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import DsprebuildError
from ...node.facts import Node
from ...providers import ANY, find_installation
from ...settings import load_settings
from . import connection, environment, filesystems
from .finding import Finding, Level, problem


class Checkup(NamedTuple):
    settings: list[tuple[str, str, str]]  # Each is a name, a value and its origin.
    findings: list[Finding]

    @property
    def is_healthy(self) -> bool:
        return all(finding.level is not Level.PROBLEM for finding in self.findings)


def check_up(python: str | None, **flags: object) -> Checkup:
    """A fault in one place is a finding, and the checks that don't depend on it still run."""
    findings, installation, accelerator = [], None, ""
    try:
        probed = find_installation(python, ANY)
        if not probed.provider.is_primary and not probed.has_hook:
            probed = find_installation(python)  # With neither, this is hardly the training environment.
        accelerator = probed.default_accelerator
        probed.require_support(accelerator)
        installation = probed
        text = f"{probed} ({probed.python}); {accelerator} accelerator, {Node(probed).hardware(accelerator)}"
        findings.append(Finding("environment", Level.OK, text))
    except DsprebuildError as error:
        findings.append(problem("environment", error))
    try:
        prefix, path = (installation.prefix, installation.path) if installation else (Path(sys.prefix), ())
        settings = load_settings(prefix, path, **flags)
    except DsprebuildError as error:
        return Checkup([], [*findings, problem("settings", error)])  # Other checks would judge the wrong cache.

    checks = {"settings": connection.check_variables(settings), "cache": connection.check_cache(settings)}
    if installation:
        checks["hook"] = environment.check_hook(installation, settings)
        checks["ops"] = environment.check_ops(installation, settings, accelerator)
        checks["extensions"] = environment.check_extensions(installation, settings, accelerator)
        checks["libstdc++"] = environment.check_libstdcxx(installation)
        checks["building"] = environment.check_toolchain(installation, settings, accelerator)
    checks["store"] = filesystems.check_store(settings)
    checks["JIT locks"] = filesystems.check_jit_locks()
    checks["Triton"] = filesystems.check_triton()
    checks["audit log"] = filesystems.check_audit_log(settings)
    for topic, check in checks.items():
        findings += [found for found in _guarded(topic, check) if found[1:] not in [seen[1:] for seen in findings]]
    return Checkup(connection.shown_settings(settings), findings)


def _guarded(topic: str, check: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from check
    except DsprebuildError as error:
        yield problem(topic, error)
    except OSError as error:
        yield Finding(topic, Level.WARNING, f"could not be checked: {error}", "Check the rights of that path.")
