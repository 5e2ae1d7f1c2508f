"""Lines that look like a failure, and that healthy jobs print too."""

from __future__ import annotations

from ..rule import Role, Rule


def _probe(name: str, op: str, library: str, messages: tuple[str, ...]) -> Rule:
    return Rule(
        Role.NOISE,
        name,
        messages,
        summary=f"DeepSpeed probes for {library} when it is imported. Only a job that uses {op} needs it.",
        unless=tuple(f"{rule}:{op}" for rule in ("build-failed", "op-incompatible", "op-not-installed", "op-code")),
    )


NOISE = (
    _probe("libaio-probe", "async_io", "libaio", ("cannot find -laio", "async_io requires the dev libaio")),
    _probe(
        "cufile-probe",
        "gds",
        "cuFile",
        ("cannot find -lcufile", "libcufile.so: undefined reference", "needed by {path}libcufile.so, not found"),
    ),
)
