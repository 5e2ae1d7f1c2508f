"""Define what a node reports about a miss. Any job can write a report, so it holds only names and numbers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..accelerators import ACCELERATORS, has_gpus
from ..accelerators.arch import Arch
from ..accelerators.cuda.archs import buildable_for, parse_archs, why_cuda_cannot_build
from ..errors import UsageError
from ..formats import OP_PATTERN, PROVIDER_PATTERN, fields_of
from ..model import document
from ..model.cpu import level_name, parse_levels, require_levels_of
from ..model.document import matching, typed
from ..model.manifest import Artifact, Stack
from ..model.ops import OpChoice
from ..model.providers import kind_named
from ..model.request import BuildRequest, targets_to_build
from ..model.selection import OpRequest, select
from ..model.support import is_portable
from ..versions import Version, parse_version

MAX_BYTES = 4096
MAX_COUNT = 10**9
MAX_REJECTED = 32
ID_LENGTH = 8  # of the start of an artifact's id
_MAX_GPU_KINDS = 4
_NAME_LENGTH, _REASON_LENGTH = 100, 300
_ANY_ARCH = Arch(8, 0)  # With no GPU in sight any arch loads, and every CUDA builds this one.


class MissReport(NamedTuple):
    op: str
    accelerator: str
    stack: Stack
    version: str  # of the package that the op comes from
    cpu: str  # the level's name
    gpus: tuple[str, ...] = ()
    needs_portable: bool = False  # The node's glibc or libstdc++ is too old for the build that the cache has.
    is_curable: bool = True  # by a build
    is_first: bool = False  # The job has found no op yet, so it would miss the rest of the training set next.
    rejected: tuple[str, ...] = ()  # builds that seem to fit by the fields above, and that the node did not take
    reason: str = ""
    host: str = ""  # the last one to report
    times: int = 1
    last: float = 0
    hops: int = 0  # how many mirrors have passed it on
    sources: str = ""  # a digest of the package's sources, which tells a release from an edited copy of it

    @property
    def key(self) -> str:
        """Reports with the same key are one miss."""
        hardware = [self.accelerator, self.cpu, list(self.gpus), self.needs_portable, self.is_curable]
        sources = [self.sources] if self.sources else []  # Stored reports that lack it keep their keys.
        return document.fingerprint([self.op, self.release, hardware, *sources])

    @property
    def release(self) -> str:
        return release_of(self.stack, self.version)

    @property
    def software(self) -> str:
        return f"{kind_named(self.stack.provider).describe(self.version)}, {self.stack}"

    @property
    def hardware(self) -> str:
        return f"GPU {';'.join(self.gpus)}, {self.cpu}" if self.gpus else self.cpu

    @property
    def is_extension(self) -> bool:
        """Whether only the job that loads the op knows its sources, so that no worker can build it."""
        return kind_named(self.stack.provider).is_recorded(self.op)

    def plus(self, earlier: MissReport | None) -> MissReport:
        """Return this report, with the count of an earlier one of the same miss added."""
        if not earlier:
            return self
        return self._replace(
            times=min(self.times + earlier.times, MAX_COUNT), is_first=self.is_first or earlier.is_first
        )

    def build_request(self) -> BuildRequest:
        """Return the build that cures the miss. Hardware that we do not know is a UsageError."""
        level, gpus = self._known_hardware()
        cuda, archs = parse_version(self.stack.cuda), set()
        for gpu in (gpus or [_ANY_ARCH]) if has_gpus(self.accelerator) else ():
            if not (arch := buildable_for(cuda, gpu)):
                raise UsageError(f"{why_cuda_cannot_build(cuda, gpu)}." if cuda else "This torch has no CUDA.")
            archs.add(arch)
        targets = targets_to_build((level,), tuple(sorted(archs)), mixed=True)
        toolchain = "managed" if self.needs_portable else "auto"
        return BuildRequest(OpChoice.of(self.op), targets, self.accelerator, toolchain)

    def fitting(self, artifacts: Iterable[Artifact]) -> list[Artifact]:
        """Return the builds that the node may take, as far as its report tells. It alone knows its sources."""
        try:
            level, gpus = self._known_hardware()
        except UsageError:
            return []
        request = OpRequest(self.op, self.accelerator)
        return [
            each
            for each in artifacts
            if each.id[:ID_LENGTH] not in self.rejected
            and (is_portable(each.manifest.requirements.symbols) or not self.needs_portable)
            and select(request, _ReportedNode(self.stack, level, gpus, each.manifest.identity.inputs), [each]).choice
        ]

    def _known_hardware(self) -> tuple[int, tuple[Arch, ...]]:
        if self.accelerator not in ACCELERATORS:
            raise UsageError(f"{self.accelerator!r} is not an accelerator that dsprebuild builds for.")
        [level, *_] = parse_levels(self.cpu)
        require_levels_of(self.stack.machine, [level])
        gpus = parse_archs(" ".join(self.gpus)) if self.gpus else ()
        if (level_name(level), tuple(str(gpu.gpu) for gpu in gpus)) != (self.cpu, self.gpus):
            raise UsageError(f"No node calls its hardware {self.hardware!r}.")
        return level, gpus

    def dump(self) -> bytes:
        names = "op accelerator version cpu gpus needs_portable is_curable is_first rejected reason host last hops"
        stack = {**self.stack.to_json(), "provider": self.stack.provider}
        fields = fields_of(self, tuple(names.split()))
        return document.dump(**fields, environment=stack, count=self.times, sources=self.sources)

    @classmethod
    def load(cls, data: bytes, origin: object) -> MissReport:
        with document.reading(data, origin) as fields:
            stack = fields["environment"]
            return cls(
                op=matching(fields["op"], OP_PATTERN),
                accelerator=matching(fields["accelerator"], r"[a-z]{1,20}"),
                stack=Stack(
                    python=matching(stack["python"], r"[a-z0-9]{1,20}"),
                    machine=matching(stack["machine"], r"[a-z0-9_]{1,20}"),
                    torch=_text(stack["torch"]),
                    cuda=_text(stack["cuda"]),
                    cxx11_abi=typed(stack["cxx11_abi"], bool),
                    torch_build=_text(stack["torch_build"]),
                    provider=matching(stack["provider"], PROVIDER_PATTERN),
                ),
                version=_text(fields["version"]),
                cpu=_text(fields["cpu"]),
                gpus=tuple(_text(name, 40) for name in _short_list(fields["gpus"], _MAX_GPU_KINDS)),
                needs_portable=typed(fields["needs_portable"], bool),
                is_curable=typed(fields["is_curable"], bool),
                is_first=typed(fields["is_first"], bool),
                rejected=tuple(
                    matching(name, f"[0-9a-f]{{{ID_LENGTH}}}") for name in _short_list(fields["rejected"], MAX_REJECTED)
                ),
                reason=_text(fields["reason"], _REASON_LENGTH),
                host=_text(fields["host"]),
                times=int(_within(typed(fields["count"], int), 1, MAX_COUNT)),
                last=_within(fields["last"], 0, 10**10),
                hops=int(_within(typed(fields["hops"], int), 0, 100)),
                sources=matching(fields.get("sources", ""), "[0-9a-f]{0,20}"),
            )

    def tidied(self) -> MissReport:
        """Cut a node's own words down to what `load` takes."""
        return self._replace(reason=_tidy(self.reason, _REASON_LENGTH), host=_tidy(self.host, _NAME_LENGTH))


def release_of(stack: Stack, version: str) -> str:
    """Return one name for all that a worker's environment must have in common with a node's."""
    return document.fingerprint([stack.key, version])


class _ReportedNode(NamedTuple):
    """These are the `Facts` of a node that has reported. Whatever its report leaves out is taken to fit."""

    reported: Stack
    cpu_level: int
    gpus: tuple[Arch, ...]
    inputs: Mapping[str, str]
    driver: Version | None = None

    def stack(self, provider: str) -> Stack:
        return self.reported

    def digest(self, provider: str, path: str) -> str | None:
        return self.inputs[path]

    def symbol_version(self, family: str) -> Version:
        return (10**9,)

    def has_library(self, soname: str) -> bool:
        return True

    def torchs_soname(self, soname: str) -> str:
        return soname

    def distrust(self, artifact: Artifact) -> str | None:
        return None


def _text(value: object, length: int = _NAME_LENGTH) -> str:
    """Accept only printable ASCII, which can't steer a terminal, and at most doubles in JSON."""
    return matching(value, f"[ -~]{{0,{length}}}")


def _tidy(text: str, length: int) -> str:
    return re.sub("[^ -~]", "?", text)[:length]


def _short_list(value: object, length: int) -> list[object]:
    if len(items := typed(value, list)) > length:
        raise ValueError(f"a list has more than {length} items")
    return items


def _within(number: float, least: float, most: float) -> float:
    if not least <= number <= most:
        raise ValueError(f"a number is not between {least} and {most}")
    return float(number)
