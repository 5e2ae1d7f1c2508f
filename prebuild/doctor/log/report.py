"""A diagnosis as text and as JSON."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from ...machines import HOST
from ...model.request import PLACEHOLDER, BuildRequest
from .culprit import Culprit
from .diagnosis import Diagnosis, Finding
from .installs import SOURCE

_NOTHING = (
    "Nothing in this log is a known failure of DeepSpeed's ops.\n"
    "If the job failed, pass standard output and standard error of all ranks, "
    "and run `dsprebuild doctor` on the node."
)

_STUB = "~/nvcc-stub"
# It answers `nvcc -V` with torch's CUDA version, and fails at all else, so nothing takes it for a compiler.
_PRINTS_STUB = 'import torch; print("#!/bin/sh\\ntest $1 = -V && echo release", torch.version.cuda)'


def render(diagnosis: Diagnosis) -> str:
    """Return the report as paragraphs, with no line break at the end."""
    paragraphs = _failure(diagnosis) if diagnosis.causes else [[_NOTHING]]
    paragraphs.append(_listing("These lines are harmless:", diagnosis.harmless))
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _failure(diagnosis: Diagnosis) -> list[list[str]]:
    root, *others = diagnosis.causes
    title = "Root cause" if diagnosis.conclusive else "The root cause is not in this log. Its first effect"
    return [
        [f"{title}: {root.summary}", *_evidence(root, "  ")],
        _command(diagnosis),
        _listing("Also wrong:", others),
        _listing("Errors that follow from it:", diagnosis.symptoms),
        _plain_fixes(diagnosis),
    ]


def _evidence(finding: Finding, indent: str) -> list[str]:
    place = f"{finding.file}, line {finding.line}" if finding.file else f"line {finding.line}"
    return [f"{indent}{place}: {finding.text}", *(f"{indent}  {line}" for line in finding.rest)]


def _listing(title: str, findings: Sequence[Finding]) -> list[str]:
    lines = [line for finding in findings for line in (f"  {finding.summary}", *_evidence(finding, "    "))]
    return [title, *lines] if lines else []


def _command(diagnosis: Diagnosis) -> list[str]:
    """Return the one command that cures the job, with what has to come before it, or why there is none."""
    if diagnosis.obstacle:
        return [f"No build cures this. {diagnosis.obstacle}"]
    if not diagnosis.has_command:
        return []
    lines, request = install_advice(diagnosis), diagnosis.request or BuildRequest()
    if not request.record:
        lines += _fix_advice(diagnosis)
    if request.record or diagnosis.culprit is Culprit.TRITON:
        lines += _recording_advice(diagnosis, request)
    if diagnosis.culprit is Culprit.EXTENSION and _lacks_archs(diagnosis, request):
        lines.append("  For CUDA sources, away from the job's GPUs, add their archs, as in --arch '8.0;9.0'.")
    still_needed = [f"  {cause.fix}" for cause in diagnosis.causes if not cause.prebuilding_helps]
    return [*lines, "The job needs this as well:", *still_needed] if still_needed else lines


def install_advice(diagnosis: Diagnosis) -> list[str]:
    """Return the lines that say how to install DeepSpeed before any build, if that is needed."""
    if not diagnosis.install:
        return []
    lines = [
        "First install DeepSpeed with no op compiled in, unless you have done so. Set no other DS_BUILD_* variable:",
        f"  {diagnosis.install}",
    ]
    if SOURCE in diagnosis.install.split():
        lines.append(f"  {SOURCE} stands for the folder or the address from which you installed it.")
    return lines


def _fix_command(diagnosis: Diagnosis) -> str:
    words = [word for log in diagnosis.logs or ["FILE"] for word in ("--log", log)]
    if diagnosis.python:
        words += ["--python", diagnosis.python]
    return f"dsprebuild fix {shlex.join(words)}"


def _fix_advice(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.package and not diagnosis.package.is_published:
        return [
            f"If {diagnosis.package.name} compiles in its setup.py, this builds it for your torch and installs it:",
            f"  dsprebuild fix --package {SOURCE}",
            f"  {SOURCE} stands for its release, or for the folder or the address from which you installed it.",
        ]
    if diagnosis.package:
        lead = f"This builds {diagnosis.package.name} for your torch and installs it. Away from the GPUs, add --arch:"
    elif diagnosis.needs_compiler:
        lead = "This puts a compiler into the job's environment, for torch.compile on nodes that have none:"
    else:
        lead = "This builds the job's ops once, so that no node compiles:"
    lines = [lead, f"  {_fix_command(diagnosis)}"]
    if diagnosis.versions.machine not in ("", HOST):
        lines.append(f"  Run it on an {diagnosis.versions.machine} node, as the job was.")
    if not diagnosis.logs:
        lines.append("  FILE stands for a file that holds this log.")
    if diagnosis.request and _lacks_archs(diagnosis, diagnosis.request):
        lines.append("  The log names no GPU. Away from the job's GPUs, add their archs, as in --arch '8.0;9.0'.")
    return lines


def _recording_advice(diagnosis: Diagnosis, request: BuildRequest) -> list[str]:
    """Return the lines that lead to `build --record`. A log does not show how its job was started."""
    culprit, python = diagnosis.culprit, diagnosis.python
    if not request.record:
        request = BuildRequest(record=(PLACEHOLDER,))
        lines = ["  Up to Triton 3.6, a job that runs Triton's kernels also compiles launchers. To build those too:"]
    elif culprit is Culprit.TRITON:
        lines = ["This runs the job, and builds Triton's C modules once, so that no node compiles:"]
    elif diagnosis.causes[0].rule == "asks-for-nvcc":
        lines = [*_stub_advice(python), "Then this runs the job, and builds its extensions once:"]
    else:
        lines = ["The code that failed is not DeepSpeed's. This runs the job, and builds its extensions once:"]
    lines.append(f"  {request._replace(python=python or '').command()}")
    lines.append(f"  {PLACEHOLDER} stands for the command that starts your job, such as `python train.py`.")
    if culprit is Culprit.TRITON:
        lines.append("  Run it on a node with a GPU, since Triton starts only there. The node needs no compiler.")
    return lines


def _stub_advice(python: str | None) -> list[str]:
    return [
        "The project needs only nvcc's version. Make a stub that prints it, and set CUDA_HOME so in every job:",
        f"  mkdir -p {_STUB}/bin",
        f"  {shlex.join([python or 'python', '-c', _PRINTS_STUB])} > {_STUB}/bin/nvcc",
        f"  chmod +x {_STUB}/bin/nvcc",
        f"  export CUDA_HOME={_STUB}",
    ]


def _lacks_archs(diagnosis: Diagnosis, request: BuildRequest) -> bool:
    """Tell whether the job may have had GPUs that the log does not name."""
    return not request.archs and diagnosis.versions.accelerator != "cpu" and diagnosis.versions.cuda != ()


def _plain_fixes(diagnosis: Diagnosis) -> list[str]:
    causes = [cause for cause in diagnosis.causes if cause.prebuilding_helps or not diagnosis.has_command]
    fixes = dict.fromkeys(f"  {cause.fix}" for cause in causes if cause.fix)
    if not fixes:
        return []
    if not diagnosis.conclusive:
        return ["To find the cause:", *fixes]
    return ["Or, without prebuilding:" if diagnosis.has_command else "Fix:", *fixes]


def to_json(diagnosis: Diagnosis) -> dict[str, Any]:
    request, obstacle = diagnosis.request, diagnosis.obstacle
    command = request.command() if request and not request.record else None
    return {
        "conclusive": diagnosis.conclusive,
        "causes": [_finding_json(finding) for finding in diagnosis.causes],
        "symptoms": [_finding_json(finding) for finding in diagnosis.symptoms],
        "harmless": [_finding_json(finding) for finding in diagnosis.harmless],
        "package": diagnosis.package and diagnosis.package.name,
        "ops": list(request.ops.names) if request else [],
        "archs": list(map(str, request.archs)) if request else [],
        "command": _fix_command(diagnosis) if diagnosis.needs_compiler or diagnosis.needs_package else command,
        "record": request.command() if request and request.record else None,
        "install": diagnosis.install or None,
        "obstacle": obstacle and {"cause": obstacle.cause, "fix": obstacle.fix},
        "environment": diagnosis.environment and str(diagnosis.environment),
    }


def _finding_json(finding: Finding) -> dict[str, Any]:
    names = ("rule", "summary", "file", "line", "text", "fix")
    return {**{name: getattr(finding, name) for name in names}, "rest": list(finding.rest)}
