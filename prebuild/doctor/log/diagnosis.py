"""Tells cause from effect among a log's hits."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from ...errors import UsageError
from ...model.request import BuildRequest
from ...model.support import Versions
from ...providers.catalog import install_command
from .command import build_request, is_foreign, unfinished_loads
from .reader import windows
from .rule import UNFINISHED_LOAD, Role
from .rules import RULES
from .scan import Hit, scan
from .versions import environment_in, release_in, versions_in

_FACT = re.compile(r"(node|cache|why|Nearest):|Error: \w+ \([^()]*\) was not built:")
_WINDOWS_FIX = "Install Visual Studio's C++ build tools and start the job from their prompt, or run it in WSL 2."


@dataclass(frozen=True)
class Finding:
    rule: str
    summary: str
    file: str  # It is empty unless several logs were read.
    line: int
    text: str
    rest: tuple[str, ...]  # These are the facts in the later lines of one of dsprebuild's own messages.
    fix: str  # This is what cures the failure without dsprebuild, if anything does.


@dataclass(frozen=True)
class Diagnosis:
    causes: tuple[Finding, ...] = ()  # The root cause is first. There is none if nothing was recognised.
    symptoms: tuple[Finding, ...] = ()
    request: BuildRequest | None = None  # It is None if no build of ours cures the failure.
    # This is False when the log shows only that something failed, and `causes` then holds the earliest effect.
    conclusive: bool = False
    versions: Versions = field(default_factory=Versions)
    environment: Path | None = None  # This is the folder of the job's Python environment. It may not exist here.
    obstacle: UsageError | None = None  # This says why there is no request, if a build cures such failures elsewhere.
    install: str = ""  # If installing DeepSpeed is what failed, this command installs it with no toolkit.
    logs: tuple[str, ...] = ()  # These are the names of the files that were read. Standard input has none.
    python: str | None = None  # The user has named this as the job's Python.


def diagnose(*streams: BinaryIO, python: str | None = None, accelerator: str | None = None) -> Diagnosis:
    """Read the logs of one job to their ends. Raises UsageError if one is compressed.

    `python` and `accelerator` are what the user says of the job, which counts for more than the log.
    """
    hits = scan((stream.name if len(streams) > 1 else "", windows(stream)) for stream in streams)
    counting = _hits_that_count(hits)
    causes = (
        _having(counting, Role.OWN, Role.CAUSE)
        or _having(counting, Role.SUSPECT)
        or _having(counting, Role.SYMPTOM)[:1]
    )
    if not causes:
        return Diagnosis()
    symptoms = [hit for hit in _having(counting, Role.SYMPTOM, Role.ECHO) if hit not in causes]
    versions, foreign = versions_in(hits), is_foreign(hits, causes + symptoms)
    versions = versions._replace(accelerator=accelerator or versions.accelerator)
    try:
        request, obstacle = build_request(hits, causes + symptoms, versions), None
    except UsageError as error:
        request, obstacle = None, error
    return Diagnosis(
        causes=tuple(_finding(hit, versions, foreign) for hit in causes),
        symptoms=tuple(_finding(hit, versions, foreign) for hit in symptoms),
        request=request,
        conclusive=causes[0].rule.role is not Role.SYMPTOM,
        versions=versions,
        environment=environment_in(hits),
        obstacle=obstacle,
        install=_install_line(hits, python) if request and "installing-deepspeed" in hits else "",
        logs=tuple(name for stream in streams if os.path.isfile(name := str(getattr(stream, "name", "")))),
        python=python,
    )


def _install_line(hits: Mapping[str, Hit], python: str | None) -> str:
    """Return the command that installs DeepSpeed. It names `python`, which need not be the active environment's."""
    if python and os.path.isdir(python):
        python = os.path.join(python, "bin/python")
    if "installer-is-uv" in hits:
        return install_command("uv pip", release_in(hits)) + (f" --python {shlex.quote(python)}" if python else "")
    return install_command(f"{shlex.quote(python)} -m pip" if python else "pip", release_in(hits))


def _hits_that_count(hits: Mapping[str, Hit]) -> list[Hit]:
    """Return the hits whose conditions hold and that no other hides, in the table's order."""
    seen = {*hits, *(f"{name}:{op}" for name, hit in hits.items() for op in hit.values("op"))}
    seen |= {UNFINISHED_LOAD} if unfinished_loads(hits) else set()
    rules = [
        rule
        for rule in RULES
        if rule.name in hits and (not rule.needs or seen & set(rule.needs)) and not seen & set(rule.unless)
    ]
    hidden = {name for rule in rules for name in rule.hides}
    return [hits[rule.name] for rule in rules if rule.name not in hidden]


def _having(hits: list[Hit], *roles: Role) -> list[Hit]:
    return [hit for hit in hits if hit.rule.role in roles]


def _finding(hit: Hit, versions: Versions, is_foreign: bool) -> Finding:
    """Any line after one of our errors may be the job's, with its secrets. So only our own facts are quoted."""
    rule = hit.rule
    summary, fix = (text.format_map(hit.variants[0]) for text in (rule.summary, rule.fix))
    if is_foreign and rule.foreign_fix:
        fix = rule.foreign_fix
    elif versions.system == "Windows" and rule.is_fix_for_linux:
        fix = _WINDOWS_FIX
    line, text, rest = hit.quote
    return Finding(rule.name, summary, hit.file, line, text, tuple(takewhile(_FACT.match, rest)), fix)
