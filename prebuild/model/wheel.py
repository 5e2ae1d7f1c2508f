"""How an artifact is named, tagged and laid out as a wheel."""

import re
from typing import NamedTuple

from .document import Document, fingerprint, matching
from .manifest import Artifact, Content, Requirements
from .words import Version

HOOK_PROJECT = "dsprebuild"
HOOK_FILE = "dsprebuild_hook.pth"
INSTALLED_FOLDER = "dsprebuild_ops"
WHEEL_PATTERN = r"dsprebuild[a-z0-9_]{0,120}-[0-9][a-z0-9.]{0,30}\+[a-z0-9.]{1,40}(-[a-z0-9_]{1,30}){3}\.whl"

# The newest symbol versions that each manylinux tag allows.
_MANYLINUX: dict[str, dict[str, Version]] = {
    "2_17": {"GLIBC": (2, 17), "GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7), "GCC": (4, 8, 0)},
    "2_24": {"GLIBC": (2, 24), "GLIBCXX": (3, 4, 22), "CXXABI": (1, 3, 10), "GCC": (4, 8, 0)},
    "2_28": {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    "2_31": {"GLIBC": (2, 31), "GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    "2_34": {"GLIBC": (2, 34), "GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    "2_35": {"GLIBC": (2, 35), "GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)},
    "2_39": {"GLIBC": (2, 39), "GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}
SYMBOL_FAMILIES = tuple(_MANYLINUX["2_28"])


def _within(symbols: dict[str, Version], policy: str) -> bool:
    return all(version <= _MANYLINUX[policy].get(family, ()) for family, version in symbols.items())


def is_portable(symbols: dict[str, Version]) -> bool:
    """Whether a binary that uses these symbol versions loads wherever a current torch does."""
    return _within(symbols, "2_28")


def platform_tag(requirements: Requirements, machine: str) -> str:
    policy = next((policy for policy in _MANYLINUX if _within(requirements.symbols, policy)), None)
    return f"manylinux_{policy}_{machine}" if policy else f"linux_{machine}"


def wheel_tag(artifact: Artifact) -> tuple[str, str, str]:
    abi, machine = artifact.environment.python, artifact.environment.machine
    return abi.rstrip("dt"), abi, platform_tag(artifact.manifest.requirements, machine)


def project_name(artifact: Artifact) -> str:
    """One name for each identity and hardware, because an environment holds one version of a name."""
    needs = artifact.manifest.requirements
    hardware = [f"sm{arch.number}" for arch in needs.cubins[:6]]
    hardware += [f"v{needs.cpu_level}"] if needs.cpu_level else []
    variant = [artifact.manifest.identity.to_json(), needs.hardware, artifact.manifest.provenance.mixed]
    return re.sub(r"[-_]+", "-", "-".join([HOOK_PROJECT, artifact.op, *hardware, fingerprint(variant, 8)]))


def project_version(artifact: Artifact) -> str:
    """A local version, which no public index may hold. The `h` keeps leading zeros from being dropped."""
    return f"1+h{artifact.id}"


def wheel_filename(artifact: Artifact) -> str:
    name = project_name(artifact).replace("-", "_")
    return "-".join([name, project_version(artifact), *wheel_tag(artifact)]) + ".whl"


def folder_in_wheel(artifact: Artifact) -> str:
    return f"{INSTALLED_FOLDER}/{artifact.op}/{artifact.id}"


def marker_in_wheel(artifact: Artifact) -> str:
    """An empty file. pip removes a folder on uninstalling only if some package had a file directly in it."""
    return f"{INSTALLED_FOLDER}/.{artifact.id}"


class Wheel(NamedTuple):
    filename: str
    content: Content
    metadata: Content  # of its METADATA file, which an index serves beside it

    @property
    def project(self) -> str:
        return self.filename.split("-")[0].replace("_", "-")

    @property
    def version(self) -> str:
        return self.filename.split("-")[1]

    @property
    def pin(self) -> str:
        return f"{self.project}=={self.version}"

    def to_json(self) -> Document:
        return {"filename": self.filename, **self.content._asdict(), "metadata": self.metadata._asdict()}

    @classmethod
    def parse(cls, fields: Document) -> "Wheel":
        filename = matching(fields["filename"], WHEEL_PATTERN)
        return cls(filename, Content.parse(fields), Content.parse(fields["metadata"]))


class Record(NamedTuple):
    """An artifact as a cache lists it: with the wheel that carries it."""

    artifact: Artifact
    wheel: Wheel

    def to_json(self) -> Document:
        return {**self.artifact.to_json(), "wheel": self.wheel.to_json()}

    @classmethod
    def parse(cls, fields: Document) -> "Record":
        record = cls(Artifact.parse(fields), Wheel.parse(fields["wheel"]))
        if record.wheel.filename != wheel_filename(record.artifact):
            raise ValueError(f"the manifest is not that of {record.wheel.filename}")
        return record
