"""A diagnosis as text and as JSON."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import Any

from ...machines import HOST
from .diagnosis import Diagnosis, Finding
from .recording import TRITON_RULES, recording_advice

_NOTHING = (
    "Nothing in this log is a known failure of DeepSpeed's ops.\n"
    "If the job failed, pass standard output and standard error of all ranks, "
    "and run `dsprebuild doctor` on the node."
)


def render(diagnosis: Diagnosis) -> str:
    """Return the report as paragraphs, with no line break at the end."""
    if not diagnosis.causes:
        return _NOTHING
    root, *others = diagnosis.causes
    title = "Root cause" if diagnosis.conclusive else "The root cause is not in this log. Its first effect"
    paragraphs = [
        [f"{title}: {root.summary}", *_evidence(root, "  ")],
        _cure(diagnosis),
        _listing("Also wrong:", others),
        _listing("Errors that follow from it:", list(diagnosis.symptoms)),
        _plain_fixes(diagnosis),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _evidence(finding: Finding, indent: str) -> list[str]:
    place = f"{finding.file and f'{finding.file}, '}line {finding.line}"
    return [f"{indent}{place}: {finding.text}", *(f"{indent}  {line}" for line in finding.rest)]


def _listing(title: str, findings: list[Finding]) -> list[str]:
    lines = [line for finding in findings for line in (f"  {finding.summary}", *_evidence(finding, "    "))]
    return lines and [title, *lines]


def _cure(diagnosis: Diagnosis) -> list[str]:
    """Return the one command that cures the job, or why there is none."""
    request, versions, root = diagnosis.request, diagnosis.versions, diagnosis.causes[0]
    if obstacle := diagnosis.obstacle:
        return [f"No build cures this. {obstacle}"]
    if not request:
        return []
    if request.record:
        lines = recording_advice(request, root.rule, diagnosis.python)
    else:
        logs = [word for log in diagnosis.logs or ["FILE"] for word in ("--log", log)]
        logs += ["--python", diagnosis.python] if diagnosis.python else []
        lines = ["This builds the job's ops once, so that no node compiles:", f"  dsprebuild fix {shlex.join(logs)}"]
        if versions.machine not in ("", HOST):
            lines.append(f"  Run it on an {versions.machine} node, as the job was.")
        if not diagnosis.logs:
            lines.append("  FILE stands for a file that holds this log.")
        if not request.archs and request.accelerator != "cpu" and versions.cuda != ():
            lines.append("  The log names no GPU. Away from the job's GPUs, add their archs, as in --arch '8.0;9.0'.")
        if root.rule in TRITON_RULES:
            lines += recording_advice(request, root.rule, diagnosis.python)
    if diagnosis.install:
        return [
            "Installing DeepSpeed is what failed. First install it with no toolkit:",
            f"  {diagnosis.install}",
            *lines,
        ]
    return lines


def _plain_fixes(diagnosis: Diagnosis) -> list[str]:
    fixes = dict.fromkeys(f"  {cause.fix}" for cause in diagnosis.causes if cause.fix)
    if not fixes:
        return []
    if not diagnosis.conclusive:
        return ["To find the cause:", *fixes]
    return ["Or, without prebuilding:" if diagnosis.request else "Fix:", *fixes]


def to_json(diagnosis: Diagnosis) -> dict[str, Any]:
    request, obstacle = diagnosis.request, diagnosis.obstacle
    return {
        "conclusive": diagnosis.conclusive,
        "causes": [_finding_json(finding) for finding in diagnosis.causes],
        "symptoms": [_finding_json(finding) for finding in diagnosis.symptoms],
        "ops": list(request.ops.names) if request else [],
        "archs": list(map(str, request.archs)) if request else [],
        "command": request.command() if request and not request.record else None,
        "record": request.command() if request and request.record else None,
        "install": diagnosis.install or None,
        "obstacle": obstacle and {"cause": obstacle.cause, "fix": obstacle.fix},
        "environment": diagnosis.environment and str(diagnosis.environment),
    }


def _finding_json(finding: Finding) -> dict[str, Any]:
    return {**asdict(finding), "rest": list(finding.rest)}
