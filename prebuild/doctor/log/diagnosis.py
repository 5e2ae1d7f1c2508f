"""Tells cause from effect among a log's hits."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from ...errors import UsageError
from ...model.request import BuildRequest
from ...model.support import Versions
from .command import NO_COMPILER_FOR_TORCH, build_request
from .culprit import Culprit, culprit_of, unfinished_loads
from .installs import Package, install_line, package_in
from .ops import OPS
from .rule import STALLED_LOAD, UNFINISHED_LOAD, Role
from .rules import RULES
from .scan import Hit, scan
from .versions import cache_in, environment_in, versions_in
from .window import windows

_FACT = re.compile(r"(node|cache|why|Nearest):|Error: \w+ \([^()]*\) was not built:")

_NAMES_CUDA = re.compile("cuda|nvcc", re.IGNORECASE)
_ON_WINDOWS = "Install Visual Studio's C++ build tools and start the job from their prompt, or run it in WSL 2."
_ROCM_TOOLS = (
    "Install ROCm's development packages, with hipcc, in the version that torch was built with (`torch.version.hip`), "
    "and set ROCM_HOME to their root."
)
_ROCM_ARCHS = "Name your GPUs' archs in PYTORCH_ROCM_ARCH, and use a torch and a ROCm that have code for them."


@dataclass(frozen=True)
class Finding:
    rule: str
    summary: str
    file: str  # It is empty unless several logs were read.
    line: int
    text: str
    rest: tuple[str, ...]  # These are the facts in the later lines of one of dsprebuild's own messages.
    fix: str  # This is what cures the failure without dsprebuild, if anything does.
    prebuilding_helps: bool


@dataclass(frozen=True)
class Diagnosis:
    causes: tuple[Finding, ...] = ()  # The root cause is first. There is none if nothing was recognised.
    symptoms: tuple[Finding, ...] = ()
    harmless: tuple[Finding, ...] = ()  # These lines look like failures, and are none.
    culprit: Culprit = Culprit.UNKNOWN
    package: Package | None = None  # This is the culprit, if that is another compiled package.
    request: BuildRequest | None = None  # It is None if no build of ours cures the failure.
    needs_compiler: bool = False  # torch.compile found no C++ compiler, and `fix` can give it one.
    # This is False when the log shows only that something failed, and `causes` then holds the earliest effect.
    conclusive: bool = False
    versions: Versions = field(default_factory=Versions)
    environment: Path | None = None  # This is the folder of the job's Python environment. It may not exist here.
    obstacle: UsageError | None = None  # This says why there is no request, if a build cures such failures elsewhere.
    install: str = ""  # If DeepSpeed's install failed or compiled ops in, this command installs it with no toolkit.
    cache: str = ""  # A miss in the log names this cache. Anyone can write a log, so it is not to be trusted.
    logs: tuple[str, ...] = ()  # These are the names of the files that were read. Standard input has none.
    python: str | None = None  # The user has named this as the job's Python.

    @property
    def has_command(self) -> bool:
        return bool(self.request) or self.needs_compiler or self.needs_package

    @property
    def needs_package(self) -> bool:
        return bool(self.package) and not self.obstacle and self.causes[0].prebuilding_helps


def diagnose(*streams: BinaryIO, python: str | None = None, accelerator: str | None = None) -> Diagnosis:
    """Read the logs of one job to their ends. Raises UsageError if one is compressed.

    `python` and `accelerator` are what the user says of the job, which counts for more than the log.
    """
    if python and os.path.isdir(python):
        python = os.path.join(python, "bin/python")
    hits = scan((stream.name if len(streams) > 1 else "", windows(stream)) for stream in streams)
    counting = _hits_that_count(hits)
    causes = (
        _having(counting, Role.OWN, Role.CAUSE)
        or _having(counting, Role.SUSPECT)
        or _having(counting, Role.SYMPTOM)[:1]
    )
    versions = versions_in(hits)
    versions = versions._replace(accelerator=accelerator or versions.accelerator)
    harmless = tuple(_finding(hit, versions, Culprit.DEEPSPEED) for hit in _having(counting, Role.NOISE))
    if not causes:
        return Diagnosis(harmless=harmless)
    symptoms = [hit for hit in _having(counting, Role.SYMPTOM, Role.ECHO) if hit not in causes]
    culprit = culprit_of(hits, causes + symptoms)
    try:
        request, obstacle = build_request(hits, causes + symptoms, culprit, versions), None
    except UsageError as error:
        request, obstacle = None, error
    return Diagnosis(
        causes=tuple(_finding(hit, versions, culprit) for hit in causes),
        symptoms=tuple(_finding(hit, versions, culprit) for hit in symptoms),
        harmless=harmless,
        culprit=culprit,
        package=package_in(hits) if culprit is Culprit.PACKAGE else None,
        request=request,
        needs_compiler=causes[0].rule.name == NO_COMPILER_FOR_TORCH and not obstacle,
        conclusive=causes[0].rule.role is not Role.SYMPTOM,
        versions=versions,
        environment=environment_in(hits),
        obstacle=obstacle,
        install=install_line(hits, python) if request and culprit is Culprit.DEEPSPEED else "",
        cache=cache_in(hits),
        logs=tuple(name for stream in streams if os.path.isfile(name := str(getattr(stream, "name", "")))),
        python=python,
    )


def _hits_that_count(hits: Mapping[str, Hit]) -> list[Hit]:
    """Return the hits whose conditions hold and that no other hides, in the table's order."""
    seen = {*hits, *(f"{name}:{op}" for name, hit in hits.items() for op in hit.values("op"))}
    if unfinished_loads(hits):
        seen.add(UNFINISHED_LOAD)
    if _has_stalled(hits):
        seen.add(STALLED_LOAD)
    rules = [
        rule
        for rule in RULES
        if rule.name in hits and (not rule.needs or seen & set(rule.needs)) and not seen & set(rule.unless)
    ]
    hidden = {name for rule in rules for name in rule.hides}
    return [hits[rule.name] for rule in rules if rule.name not in hidden]


def _has_stalled(hits: Mapping[str, Hit]) -> bool:
    """Tell whether nothing came of the last JIT load. After loads that went well, only a killed job proves that."""
    if not (start := hits.get("silent-after-jit-start")):
        return False
    progress = [hits[rule] for rule in ("jit-progress", "op-building") if rule in hits]
    if any(map(start.is_followed_by, progress)) or ("training" in hits and start.is_followed_by(hits["training"])):
        return False
    return not progress or "job-killed" in hits


def _having(hits: list[Hit], *roles: Role) -> list[Hit]:
    return [hit for hit in hits if hit.rule.role in roles]


def _finding(hit: Hit, versions: Versions, culprit: Culprit) -> Finding:
    """Put a hit into words. Of the lines after one of our errors only its facts stay, as others may hold secrets."""
    rule, (line, text, rest) = hit.rule, hit.quote
    summary, fix = rule.summary.format_map(hit.variants[0]), _plain_fix(hit, versions, culprit)
    facts = tuple(takewhile(_FACT.match, rest))
    return Finding(rule.name, summary, hit.file, line, text, facts, fix, rule.prebuilding_helps)


def _plain_fix(hit: Hit, versions: Versions, culprit: Culprit) -> str:
    """Return the fix without dsprebuild, in the words that suit the job's platform and the project that failed."""
    rule, fields = hit.rule, hit.variants[0]
    if versions.system == "Windows" and rule.is_fix_for_linux:
        return _ON_WINDOWS
    fix = rule.fix if culprit is Culprit.DEEPSPEED else rule.foreign_fix or rule.fix
    if versions.accelerator == "rocm" and _NAMES_CUDA.search(fix):
        return _ROCM_ARCHS if "arch" in fix.lower() or rule.name == "torch-lacks-arch" else _ROCM_TOOLS
    return fix.format(**fields, oldest_gpu=_oldest_gpu(fields.get("op", "")))


def _oldest_gpu(op: str) -> str:
    return f"arch {OPS[op].oldest_gpu} or newer" if op in OPS and OPS[op].oldest_gpu else "a newer arch"
