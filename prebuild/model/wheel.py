"""How an artifact is named, tagged and laid out as a wheel."""

from __future__ import annotations

from ..formats import WHEEL_PATTERN
from ..lazy import NamedTuple
from .document import Document, matching
from .manifest import Artifact, Content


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
        return {"filename": self.filename, **self.content.to_json(), "metadata": self.metadata.to_json()}

    @classmethod
    def parse(cls, fields: Document) -> Wheel:
        filename = matching(fields["filename"], WHEEL_PATTERN)
        return cls(filename, Content.parse(fields), Content.parse(fields["metadata"]))


class Record(NamedTuple):
    """An artifact as a cache lists it: with the wheel that carries it."""

    artifact: Artifact
    wheel: Wheel

    def to_json(self) -> Document:
        return {**self.artifact.to_json(), "wheel": self.wheel.to_json()}

    @classmethod
    def parse(cls, fields: Document) -> Record:
        record = cls(Artifact.parse(fields), Wheel.parse(fields["wheel"]))
        if record.wheel.filename != record.artifact.wheel_filename:
            raise ValueError(f"the manifest is not that of {record.wheel.filename}")
        return record
