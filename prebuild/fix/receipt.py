"""What `fix` remembers in an environment: for `--undo`, and for its own next run after an upgrade."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..cache.layout import NAME_PATTERN
from ..errors import CorruptError
from ..files import draft_beside, make_public_folder, replacing
from ..model import document
from ..model.manifest import Artifact
from ..node.environment import Environment
from ..settings import fix_file


class Build(NamedTuple):
    """Where a cache lists an artifact."""

    stack: str  # the key
    op: str
    id: str

    @classmethod
    def of(cls, artifact: Artifact) -> Build:
        return cls(artifact.stack.key, artifact.op, artifact.id)


class Receipt(NamedTuple):
    had: frozenset[str] | None = None  # the packages from before `fix` brought the hook; None if it did not
    builds: frozenset[Build] = frozenset()  # of the ops that jobs have needed
    added: frozenset[str] = frozenset()  # the packages that were new with a wheel of `--package`

    @classmethod
    def read(cls, environment: Environment) -> Receipt:
        if not (file := receipt_file(environment)).exists():
            return cls()
        try:
            with document.reading(file.read_bytes(), file) as fields:
                builds = [Build(*(document.matching(name, NAME_PATTERN) for name in each)) for each in fields["builds"]]
                had = None if fields["had"] is None else frozenset(fields["had"])
                return cls(had, frozenset(builds), frozenset(fields["added"]))
        except CorruptError as error:
            raise CorruptError(error.cause, fix="Delete it. `fix --undo` then leaves the hook installed.") from None

    def with_builds(self, artifacts: Iterable[Artifact]) -> Receipt:
        """Add these. An op's builds for an earlier torch give way to them."""
        new = set(map(Build.of, artifacts))
        stacks = {build.op: build.stack for build in new}
        return self._replace(
            builds=frozenset(new | {old for old in self.builds if stacks.get(old.op) in (None, old.stack)})
        )

    def write(self, environment: Environment) -> None:
        make_public_folder((file := receipt_file(environment)).parent)
        with replacing(file, draft_beside(file), 0o644) as draft:
            had = None if self.had is None else sorted(self.had)
            draft.write(document.dump(had=had, builds=sorted(self.builds), added=sorted(self.added)))


def receipt_file(environment: Environment) -> Path:
    return fix_file(environment.prefix).with_suffix(".json")
