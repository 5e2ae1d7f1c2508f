"""Read and write the derived files of a cache: JSON indexes for nodes, and simple pages for pip and uv."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import TypeVar

from ..errors import UsageError
from ..lazy import NamedTuple
from ..model import document
from ..model.document import Document
from ..model.manifest import Artifact
from ..model.revocation import is_revoked
from ..model.wheel import Record, Wheel
from . import layout

T = TypeVar("T")


class OpIndex(NamedTuple):
    """An index lists all that a cache holds of one op in one environment."""

    records: tuple[Record, ...] = ()
    revoked: frozenset[str] = frozenset()
    incomplete: str = ""  # why it may lack something: it was merged while one of several caches was out of reach
    damaged: int = 0  # how many entries could not be parsed. They are passed over, and not written back.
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

    def record_of(self, artifact: Artifact) -> Record:
        return next(record for record in self.records if record.artifact.id == artifact.id)

    def dump(self) -> bytes:
        artifacts = [record.to_json() for record in sorted(self.records, key=lambda each: each.artifact.id)]
        notes = {"incomplete": self.incomplete} if self.incomplete else {}
        return document.dump(artifacts=artifacts, revoked=sorted(self.revoked), **notes)

    @classmethod
    def load(cls, data: bytes, origin: object) -> OpIndex:
        with document.reading(data, origin) as fields:
            records = _parsed(fields["artifacts"], Record.parse)
            revoked = frozenset(document.typed(name, str) for name in document.typed(fields["revoked"], list))
            incomplete = "".join(filter(str.isprintable, str(fields.get("incomplete", ""))))[:500]
            return cls(tuple(records), revoked, incomplete, len(fields["artifacts"]) - len(records))

    @classmethod
    def merge(cls, indexes: Collection[OpIndex], outages: Iterable[str] = ()) -> OpIndex:
        """Join the indexes of several caches. What any has revoked is left out, and of two copies the first counts."""
        causes = dict.fromkeys([*outages, *(index.incomplete for index in indexes if index.incomplete)])
        merged = cls(
            revoked=frozenset(name for index in indexes for name in index.revoked),
            incomplete=" ".join(causes),
            damaged=sum(index.damaged for index in indexes),
            revoked_binaries=frozenset(name for index in indexes for name in index.revoked_binaries),
        )
        records: dict[str, Record] = {}
        for record in (record for index in indexes for record in index.records):
            if not is_revoked(record.artifact, merged.barred):
                records.setdefault(record.artifact.id, record)
        return merged._replace(records=tuple(records.values()))


def _parsed(entries: object, parse: Callable[[Document], T]) -> list[T]:
    """Return the entries that parse, so that a damaged one does not hide the others."""
    parsed = []
    for entry in document.typed(entries, list):
        with suppress(ValueError, LookupError, TypeError, AttributeError, UsageError):
            parsed.append(parse(entry))
    return parsed


def dump_names(names: Iterable[str]) -> bytes:
    return document.dump(names=sorted(set(names)))


def load_names(data: bytes, origin: object) -> list[str]:
    with document.reading(data, origin) as fields:
        return [document.matching(name, layout.NAME_PATTERN) for name in document.typed(fields["names"], list)]


def dump_wheels(wheels: Iterable[Wheel]) -> bytes:
    return document.dump(wheels=[wheel.to_json() for wheel in sorted(set(wheels))])


def load_wheels(data: bytes, origin: object) -> list[Wheel]:
    with document.reading(data, origin) as fields:
        return _parsed(fields["wheels"], Wheel.parse)


def html_page(title: str, links: Iterable[str]) -> bytes:
    head = f'<head><meta name="pypi:repository-version" content="1.0"><title>{title}</title></head>'
    body = "".join(f"{link}<br>\n" for link in links)
    return f"<!DOCTYPE html>\n<html>{head}<body>\n{body}</body></html>\n".encode()


def project_page(wheels: Iterable[Wheel]) -> bytes:
    """Return a project's page of the simple repository API. Wheel names hold nothing that HTML must escape."""
    links = (
        # uv sends a raw `+` as it is, and S3 reads that as a space.
        f'<a href="{_way_to_root(wheel)}{layout.wheel(wheel).replace("+", "%2B")}#sha256={wheel.content.sha256}"'
        f' data-core-metadata="sha256={wheel.metadata.sha256}">{wheel.filename}</a>'
        for wheel in sorted(wheels)
    )
    return html_page("Links", links)


def _way_to_root(wheel: Wheel) -> str:
    return "".join("../" for _ in layout.page(layout.page_of(wheel.filename)).split("/")[1:])
