"""Read and write the derived files of a cache: JSON indexes for nodes, and simple pages for pip and uv."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ..errors import UsageError
from ..formats import artifact_id
from ..model import document
from ..model.document import Document
from ..model.manifest import Artifact
from ..model.wheel import Record, Wheel
from . import layout

T = TypeVar("T")


class OpIndex(NamedTuple):
    """An index lists all that a cache holds of one op in one environment."""

    records: tuple[Record, ...] = ()
    revoked: frozenset[str] = frozenset()
    unknown: tuple[Document, ...] = ()  # entries that this release cannot parse, which it skips and writes back
    other_fields: Mapping[str, object] = {}
    revoked_binaries: frozenset[str] = frozenset()  # A reader adds them from the revocations. They are not stored.

    @property
    def barred(self) -> frozenset[str]:
        """The names that `is_revoked` goes by."""
        return self.revoked | self.revoked_binaries

    @property
    def artifacts(self) -> list[Artifact]:
        return [record.artifact for record in self.records]

    @property
    def understood(self) -> list[Record]:
        """Return the records with no requirement that this release does not know."""
        return [record for record in self.records if not record.artifact.manifest.requirements.unknown]

    @property
    def wheels(self) -> list[Wheel]:
        """Include the wheels of unknown entries where they can be parsed, so that pages keep their links."""
        others, _ = _sort_out(self.unknown, lambda entry: Wheel.parse(entry["wheel"]))
        return [*(record.wheel for record in self.records), *others]

    def with_entries(self, records: Iterable[Record], revoked: frozenset[str]) -> OpIndex:
        """An unknown entry stays unless it is revoked, or is a damaged copy of one of these records."""
        index = self._replace(records=tuple(records), revoked=revoked)
        settled = revoked.union(artifact.id for artifact in index.artifacts)
        return index._replace(unknown=tuple(entry for entry in self.unknown if id_of_entry(entry) not in settled))

    def record_of(self, artifact: Artifact) -> Record:
        return next(record for record in self.records if record.artifact.id == artifact.id)

    def dump(self) -> bytes:
        entries = [(record.artifact.id, record.to_json()) for record in self.records]
        entries += [(id_of_entry(entry), entry) for entry in self.unknown]
        artifacts = [entry for _, entry in sorted(entries, key=lambda pair: pair[0])]
        return document.dump(**self.other_fields, artifacts=artifacts, revoked=sorted(self.revoked))

    @classmethod
    def load(cls, data: bytes, origin: object) -> OpIndex:
        with document.reading(data, origin) as fields:
            records, unknown = _sort_out(document.typed(fields["artifacts"], list), Record.parse)
            others = {name: value for name, value in fields.items() if name not in ("format", "artifacts", "revoked")}
            revoked = frozenset(document.typed(name, str) for name in document.typed(fields["revoked"], list))
            return cls(tuple(records), revoked, tuple(unknown), others)


def id_of_entry(entry: Document) -> str:
    """Return the id of a record that may not parse. Its wheel's name still tells it when its manifest is damaged."""
    with suppress(LookupError, TypeError, AttributeError):
        return layout.owner_of(entry["wheel"]["filename"])
    return artifact_id(entry.get("manifest", {}), entry.get("signatures", {}))


def _sort_out(entries: Iterable[object], parse: Callable[[Document], T]) -> tuple[list[T], list[Document]]:
    """Return what parses and what does not. What is not even a JSON object comes from no release, and is dropped."""
    parsed, unknown = [], []
    for entry in entries:
        if isinstance(entry, dict):
            try:
                parsed.append(parse(entry))
            except (ValueError, LookupError, TypeError, AttributeError, UsageError):
                unknown.append(entry)
    return parsed, unknown


def dump_names(names: Iterable[str]) -> bytes:
    return document.dump(names=sorted(set(names)))


def load_names(data: bytes, origin: object) -> list[str]:
    with document.reading(data, origin) as fields:
        return [document.matching(name, layout.NAME_PATTERN) for name in document.typed(fields["names"], list)]


def load_wheels(data: bytes, origin: object) -> tuple[list[Wheel], list[Document]]:
    """Return the wheels, and the entries that this release cannot parse."""
    with document.reading(data, origin) as fields:
        return _sort_out(document.typed(fields["wheels"], list), Wheel.parse)


def html_page(title: str, links: Iterable[str]) -> bytes:
    head = f'<head><meta name="pypi:repository-version" content="1.0"><title>{title}</title></head>'
    body = "".join(f"{link}<br>\n" for link in links)
    return f"<!DOCTYPE html>\n<html>{head}<body>\n{body}</body></html>\n".encode()


def project_page(wheels: Iterable[Wheel]) -> bytes:
    """Return a project's page of the simple repository API. Wheel names hold nothing that HTML must escape."""
    links = (
        # uv sends a raw `+` as it is, and S3 reads that as a space.
        f'<a href="../../{layout.wheel(wheel).replace("+", "%2B")}#sha256={wheel.content.sha256}"'
        f' data-core-metadata="sha256={wheel.metadata.sha256}">{wheel.filename}</a>'
        for wheel in sorted(wheels)
    )
    return html_page("Links", links)
