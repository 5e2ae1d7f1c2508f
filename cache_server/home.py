"""Make the home page, which shows what the cache covers, how to install it, and what nodes have missed."""

import re
import secrets
import shlex
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.responses import HTMLResponse

from dsprebuild.cache.reader import Cache
from dsprebuild.cache.site import current_offer
from dsprebuild.errors import CorruptError, DsprebuildError, NewerFormatError
from dsprebuild.misses.progress import Progress
from dsprebuild.model.defects import verdict_on
from dsprebuild.model.manifest import Stack
from dsprebuild.model.providers import kind_named
from dsprebuild.model.trust import distrust
from dsprebuild.model.wheel import Record, Wheel
from dsprebuild.settings.keys import public_key_line
from dsprebuild.text import count
from dsprebuild.versions import Version, parse_version

from .access import Access
from .requirements import Release

PAGE_SIZE = 6  # environments
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dsprebuild_server"), autoescape=True, undefined=jinja2.StrictUndefined
)


class Row(NamedTuple):
    """A row holds the artifacts of one op that differ only in their hardware."""

    op: str
    proof: str
    signers: tuple[str, ...]
    hardware: list[str]

    @property
    def text(self) -> str:
        return " ".join([self.op, *self.hardware, self.proof, *(self.signers or ["unsigned"])])


class Section(NamedTuple):
    """A section shows one release of a package in one environment."""

    stack: Stack
    accelerator: str
    version: str
    rows: list[Row]
    builds: int
    requirements: str  # the path of its file; empty while the cache lacks dsprebuild's own wheel
    wheel: Wheel | None = None  # the one wheel of a package that compiles in its setup.py
    spec: str = ""  # what that was built from

    @property
    def package(self) -> str:
        if self.wheel:
            return f"{self.wheel.project} {self.version}"
        return kind_named(self.stack.provider).describe(self.version)

    @property
    def details(self) -> str:
        stack = self.stack
        parts = [
            self.spec,
            f"{self.accelerator} accelerator",
            stack.cuda and f"CUDA {stack.cuda}",
            stack.machine,
        ]
        parts += [f"{'' if stack.cxx11_abi else 'pre-'}C++11 ABI", f"torch build {stack.torch_build[:12]}"]
        return " · ".join(filter(None, parts))

    def matches(self, words: list[str]) -> bool:
        """The page's script filters by the same rule, on the text that the page shows."""
        texts = (f"{self.package} {self.stack} {self.details} {row.text}".lower() for row in self.rows)
        return any(all(word in text for word in words) for text in texts)


class Query(NamedTuple):
    """A query chooses one page of a few environments, since reading all of a large cache takes minutes."""

    words: str = ""  # each must occur in a row, or in the title above it
    start: int = 0  # how many environments the earlier pages have

    @classmethod
    def parse(cls, text: str) -> "Query":
        fields = dict(parse_qsl(text))
        start = fields.get("start", "")
        return cls(fields.get("q", "")[:200], int(start) if re.fullmatch(r"[0-9]{1,9}", start) else 0)

    @property
    def text(self) -> str:
        return urlencode({"q": self.words, "start": self.start})


class Coverage(NamedTuple):
    sections: list[Section]
    unreadable: list[str]  # the ops and environments whose index is damaged
    stacks: int  # in the whole cache
    query: Query

    @property
    def end(self) -> int:
        return min(self.query.start + PAGE_SIZE, self.stacks)

    @property
    def previous(self) -> Query | None:
        return self.query._replace(start=max(self.query.start - PAGE_SIZE, 0)) if self.query.start else None

    @property
    def next(self) -> Query | None:
        return self.query._replace(start=self.end) if self.end < self.stacks else None


class Setup(NamedTuple):
    """How an environment is set up for this server, in a way that never drops the server's keys."""

    pin: str  # of the site's wheel for this address; empty if there is none
    trusted_keys: list[bytes]

    def init_command(self, url: str) -> str:
        """Return the command for an environment that has dsprebuild."""
        init = shlex.join(["dsprebuild", "init", "--cache", url])
        if not self.trusted_keys:
            return init
        lines = shlex.join(map(public_key_line, self.trusted_keys))
        return f"printf '%s\\n' {lines} > site.pub && {init} --trusted-keys site.pub"


def read_setup(cache: Cache, trusted_keys: list[bytes], url: str) -> Setup:
    with suppress(DsprebuildError):  # The page is wanted most when something is damaged.
        if (offer := current_offer(cache, url, trusted_keys)) and (offer.site.keys or not trusted_keys):
            return Setup(offer.wheel.pin, trusted_keys)
    return Setup("", trusted_keys)


def read_coverage(cache: Cache, trusted_keys: Collection[bytes], query: Query) -> Coverage:
    sections: list[Section] = []
    unreadable, words, has_hook = [], query.words.lower().split(), bool(cache.hook_wheels())

    @contextmanager
    def reading(what: str) -> Iterator[None]:
        try:
            yield
        except (CorruptError, NewerFormatError):
            unreadable.append(what)

    stacks = sorted(cache.stacks(), key=lambda key: _rank(key, words), reverse=True)
    for stack in stacks[query.start : query.start + PAGE_SIZE]:
        records: list[Record] = []
        with reading(stack):
            for op in cache.ops(stack):
                with reading(f"{op} in {stack}"):
                    records += cache.index(stack, op).records
        groups = defaultdict(list)
        for record in records:
            if not distrust(record.artifact, trusted_keys):
                groups[Release.of(record)].append(record)
        found = [_section(group, release.path if has_hook else "") for release, group in groups.items()]
        sections += sorted(found, key=lambda each: (parse_version(each.version), each.accelerator), reverse=True)
    sections = [section for section in sections if section.matches(words)]
    return Coverage(sections, unreadable, len(stacks), query)


def home_page(
    coverage: Coverage, misses: Sequence[Progress], setup: Setup, url: str, access: Access, is_cut_off: bool
) -> HTMLResponse:
    nonce = secrets.token_urlsafe(16)
    page = _TEMPLATES.get_template("home.html").render(
        coverage=coverage,
        setup=setup,
        url=url,
        open_misses=[each for each in misses if not each.artifacts],
        built_misses=[each for each in misses if each.artifacts],
        access=access,
        is_cut_off=is_cut_off,
        nonce=nonce,
        count=count,
        shell=lambda *words: shlex.join(words),
        relative=_relative,
    )
    policy = f"default-src 'none'; img-src data:; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'"
    return HTMLResponse(page, headers={"Content-Security-Policy": policy, "Cache-Control": "no-store"})


def _relative(moment: float) -> str:
    """Return words such as "5 minutes ago" or "in 2 hours"."""
    seconds = moment - time.time()
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if abs(seconds) >= length:
            span = count(int(abs(seconds) / length), unit)
            return f"{span} ago" if seconds < 0 else f"in {span}"
    return "just now" if seconds < 2 else "within a minute"


def _rank(key: str, words: list[str]) -> tuple[int, Version, str]:
    """An environment's key tells its Python and torch. Those that a search names come first, then the newest torch."""
    named = sum(word.replace("+", "_") in key.lower() for word in words)
    return named, parse_version(key.partition("-torch")[2]), key


def _section(records: list[Record], requirements: str) -> Section:
    identity, version = records[0].artifact.manifest.identity, records[0].artifact.manifest.provenance.version
    section = Section(identity.stack, identity.accelerator, version, _rows(records), len(records), requirements)
    if kind_named(identity.stack.provider).is_whole:
        return section._replace(wheel=records[0].wheel, spec=records[0].artifact.manifest.provenance.recipe)
    return section


def _rows(records: list[Record]) -> list[Row]:
    groups = defaultdict(set)
    for artifact, _ in records:
        needs = artifact.manifest.requirements
        shared = artifact.op, verdict_on(artifact.manifest), tuple(sorted(artifact.signatures))
        groups[shared].add((needs.gpu_code, needs.cpu_level or 0, needs.hardware))
    return [Row(*shared, [name for *_, name in sorted(hardware)]) for shared, hardware in sorted(groups.items())]
