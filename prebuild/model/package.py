"""A package that compiles in its `setup.py`: how a user names one, and what a build's manifest says of it."""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..backports import removeprefix
from ..errors import CorruptError, UsageError
from .document import RUN_VERIFY, fingerprint
from .manifest import Manifest
from .providers import PROVIDERS

PACKAGES = PROVIDERS["package"]
SOURCE, VARIABLES, GPUS = "$source", "$variables", "$gpus"  # the inputs of a package's identity
FORMS = "Name a requirement (flash-attn==2.8.3), a folder (./apex), an archive or a git address (git+https://...)."

_ASSIGNMENT = re.compile(r"""([A-Za-z_]\w*)=(?!=)((?:'[^']*'|"[^"\\]*"|[^\s'"\\])*)\s+""", re.ASCII)
_ADDRESS = re.compile(r"(git\+[a-z]+|https?|file)://\S+")
_PATH = re.compile(r"[.~].*|.*/.*|.*\.(tar|tar\.gz|tgz|tar\.bz2|tar\.xz|zip)", re.IGNORECASE)
_LONGEST = 2000


class Spec(NamedTuple):
    """What follows `--package`: variables for the build, if any, and then where the source is."""

    source: str  # a requirement, an absolute path or an address
    variables: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str, folder: Path = Path()) -> Spec:
        """Read a spec as a shell would read `NAME=VALUE command`. A relative path starts from `folder`."""
        if len(text := text.strip()) > _LONGEST or not text.isprintable():
            raise UsageError(f"A package's spec is one line of at most {_LONGEST} characters.", fix=FORMS)
        variables = {}
        while assignment := _ASSIGNMENT.match(text):
            variables[assignment[1]] = "".join(shlex.split(assignment[2]))
            text = text[assignment.end() :]
        return cls(_source(text, folder), tuple(sorted(variables.items())))

    @classmethod
    def of(cls, manifest: Manifest) -> Spec:
        """Return the spec that builds this very release again."""
        name = name_of(manifest.identity.op)
        with suppress(UsageError):
            spec, release = cls.parse(manifest.provenance.recipe), cls.parse(f"{name}=={manifest.provenance.version}")
            return spec._replace(source=release.source) if spec.name else spec
        raise CorruptError(f"A build of {name} does not say what it was made from.", fix=RUN_VERIFY)

    @property
    def path(self) -> Path | None:
        return Path(self.source) if self.source.startswith("/") else None

    @property
    def requirement(self) -> Requirement | None:
        return None if self.path or _ADDRESS.fullmatch(self.source) else Requirement(self.source)

    @property
    def name(self) -> str:
        """The package's name, if it comes from an index. Otherwise only its `setup.py` tells that."""
        return self.requirement.name if self.requirement else ""

    @property
    def can_change(self) -> bool:
        """Whether it is an address whose source may be another tomorrow."""
        return not (self.path or self.name or re.search(r"@[0-9a-f]{40}(#|$)|#sha256=", self.source))

    def names(self, manifest: Manifest, digest: str = "") -> bool:
        """Tell whether a build is of this package. `digest` is that of the source, if it is at hand.

        A bare name takes a build from any source and with any variables.
        """
        identity, built = manifest.identity, Spec.of(manifest)
        if self == Spec(name_of(identity.op)):
            return True
        if identity.inputs.get(VARIABLES) != fingerprint(self.variables):
            return False
        if wanted := self.requirement:
            return wanted.name == built.name and wanted.specifier.contains(manifest.provenance.version, True)
        return identity.inputs.get(SOURCE) == digest if digest else str(self) == str(built)

    def __str__(self) -> str:
        """Return the text that `parse` reads, less an address's password and query, which may be a token."""
        source = re.sub(r"^((?:git\+)?https?://)(?:[^/]*@)?([^?#]*)[^#]*", r"\1\2", self.source)
        source = re.sub(r"^([a-z+]+://[^/:@]*):[^/]*@", r"\1@", source)  # ssh needs the user's name.
        return " ".join([*(f"{name}={_quoted(value)}" for name, value in self.variables), source])


def op_of(name: str) -> str:
    """Return the name under which a cache lists a package, such as `package_flash_attn`."""
    return PACKAGES.op_prefix + canonicalize_name(name).replace("-", "_")


def name_of(op: str) -> str:
    return removeprefix(op, PACKAGES.op_prefix).replace("_", "-")


def _quoted(value: str) -> str:
    """`a==1` would be a requirement, and not a variable."""
    return f"''{shlex.quote(value)}" if value.startswith("=") else shlex.quote(value)


def _source(text: str, folder: Path) -> str:
    if local := re.fullmatch(r"file://(/[^\s#]*)", text):  # That is how `pip freeze` writes a path.
        return os.path.abspath(unquote(local[1]))
    if _ADDRESS.fullmatch(text):
        return text
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if requirement and requirement.url and _ADDRESS.fullmatch(requirement.url):
        return _source(requirement.url, folder)
    if "://" in text:  # It is not shown, because it may hold a password.
        raise UsageError("A package's address starts with https:// or as in git+ssh://, and has no space.", fix=FORMS)
    if _PATH.fullmatch(text):
        return os.path.abspath(folder / os.path.expanduser(text))
    if not requirement or requirement.marker or requirement.url:
        raise UsageError(f"{text[:80]!r} is not a package.", fix=FORMS)
    return f"{canonicalize_name(requirement.name)}{requirement.specifier}"
