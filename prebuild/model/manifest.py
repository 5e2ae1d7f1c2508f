"""What is known about one compiled op: its identity, its requirements and its provenance."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, partial

from .. import formats
from ..accelerators.arch import SUFFIXES, Arch, Code, best_code, format_archs
from ..backports import removeprefix
from ..formats import DEEPSPEED as DEEPSPEED
from ..formats import FILE_PATTERN, FIRST, OP_PATTERN, Format, fields_of
from ..formats import MANIFEST_FILE as MANIFEST_FILE
from ..formats import SHA256_PATTERN as SHA256_PATTERN
from ..lazy import NamedTuple
from ..versions import Version, dotted, parse_version
from .cpu import LEVELS_BY_NAME, level_name
from .document import Document, beyond, dump, matching, printable, typed

MENDED = "mended: "  # a check that names a defect of DeepSpeed's which the build does not have
EDITED = "edited, so not mended: "  # one that names a defect whose lines a fork has changed
_KNOWN_DEFECT = "known defect: "  # what stored builds have in place of a mend
BROKEN_CHECK = "its reference check broke"
EMULATED = "under emulation"  # a check that says how the others were made
MAX_ARTIFACT_BYTES = 2**30
_INPUT_PATTERN = r"(\w[\w.+-]*/)*\w[\w.+-]*|\$[^\x00-\x1f\x7f-\x9f]+"
_input_path = lru_cache(maxsize=1024)(partial(matching, pattern=_INPUT_PATTERN))  # A listing meets each one often.


class Stack(NamedTuple):
    """The part of the identity that all of a provider's ops in one Python environment share."""

    python: str  # the ABI tag, such as cp311
    machine: str
    torch: str
    cuda: str  # empty for a CPU-only torch
    cxx11_abi: bool
    torch_build: str  # a digest of the build IDs of torch's libraries
    provider: str = DEEPSPEED

    @property
    def format(self) -> Format:
        return formats.format_for(self.provider, self.machine)

    @property
    def key(self) -> str:
        """The name of this stack's folders, in a cache and in a store."""
        return _key_of(self)

    def to_json(self) -> Document:
        return fields_of(self, self.format.stack_fields)

    def __str__(self) -> str:
        machine = "" if self.machine == "x86_64" else f" for {self.machine}"
        return f"torch {self.torch} on {self.python}{machine}"

    @classmethod
    def parse(cls, fields: Document, format: Format = FIRST) -> Stack:
        stack = cls(
            python=matching(fields["python"], r"[a-z0-9]{1,20}"),
            machine=matching(fields["machine"], r"[a-z0-9_]{1,20}"),
            torch=printable(fields["torch"]),
            cuda=printable(fields["cuda"]),
            cxx11_abi=typed(fields["cxx11_abi"], bool),
            torch_build=printable(fields["torch_build"]),
            provider=DEEPSPEED if format is FIRST else matching(fields["provider"], formats.PROVIDER_PATTERN),
        )
        if stack.format is not format:
            raise ValueError(f"format {format.number} has no ops of {stack.provider} for {stack.machine}")
        return stack


@lru_cache(maxsize=256)
def _key_of(stack: Stack) -> str:
    """A listing asks for the same key thousands of times, and each time would cost a digest."""
    return stack.format.key(stack.to_json())


class Identity(NamedTuple):
    """Must be equal on the node."""

    op: str
    accelerator: str
    builder: str  # its module below op_builder, and its class
    stack: Stack
    inputs: dict[str, str]  # SHA-256 of each source, header and builder file, by its path in the provider's root

    @property
    def package_inputs(self) -> dict[str, str]:
        """The inputs that are files of the provider's package. An extension's start with a place, such as `$0`."""
        return {path: digest for path, digest in self.inputs.items() if not path.startswith("$")}

    def to_json(self) -> Document:
        return {**fields_of(self, ("op", "accelerator", "builder", "inputs")), "environment": self.stack.to_json()}

    @classmethod
    def parse(cls, fields: Document, format: Format = FIRST) -> Identity:
        inputs = {_input_path(path): typed(digest, str) for path, digest in fields["inputs"].items()}
        if format is FIRST and (not inputs or any(path.startswith("$") for path in inputs)):
            raise ValueError("no inputs")  # Only in later formats may an op's sources be elsewhere than in its package.
        return cls(
            op=matching(fields["op"], OP_PATTERN),
            accelerator=matching(fields["accelerator"], r"[a-z]{1,20}"),
            builder=printable(fields["builder"]),
            stack=Stack.parse(fields["environment"], format),
            inputs=inputs,
        )


class Requirements(NamedTuple):
    """Must be satisfied by the node. A dimension that the op doesn't use is empty."""

    cpu_level: int | None
    cubins: tuple[Arch, ...]
    ptx: tuple[Arch, ...]
    ptx_cuda: Version  # the CUDA release that a driver must support to compile that PTX
    libraries: tuple[str, ...]  # sonames, less those that the wheel carries
    symbols: dict[str, Version]  # the newest version used of GLIBC, GLIBCXX, CXXABI and GCC
    unknown: Mapping[str, object] = {}  # what a later release requires, as it was stored; no node meets it

    @property
    def gpu_code(self) -> tuple[Arch, ...]:
        """As `--arch` would ask for it."""
        return tuple(arch._replace(ptx=arch in self.ptx) for arch in sorted({*self.cubins, *self.ptx}))

    def code_for(self, gpu: Arch, driver: Version | None = None) -> Code | None:
        """Return the code that a GPU would run. A driver that is too old cannot compile the PTX."""
        return best_code(self.cubins, self.ptx if driver is None or driver >= self.ptx_cuda else (), gpu)

    @property
    def hardware(self) -> str:
        return "needs a newer dsprebuild" if self.unknown else describe_hardware(self.gpu_code, self.cpu_level)

    def to_json(self) -> Document:
        return {
            "cpu_level": self.cpu_level and level_name(self.cpu_level),
            "cubins": [formats.arch_name(arch.major, arch.minor, arch.suffix) for arch in self.cubins],
            "ptx": [formats.arch_name(arch.major, arch.minor, arch.suffix) for arch in self.ptx],
            "ptx_cuda": dotted(self.ptx_cuda),
            "libraries": list(self.libraries),
            "symbols": {family: dotted(version) for family, version in self.symbols.items()},
            **self.unknown,
        }

    @classmethod
    def parse(cls, fields: Document) -> Requirements:
        """Whatever would not be written back as it was read is not understood, and goes into `unknown`."""
        known = cls(
            cpu_level=next((level for name, level in LEVELS_BY_NAME.items() if name == fields["cpu_level"]), None),
            cubins=tuple(map(_stored_arch, typed(fields["cubins"], list))),
            ptx=tuple(map(_stored_arch, typed(fields["ptx"], list))),
            ptx_cuda=parse_version(fields["ptx_cuda"]),
            libraries=tuple(matching(name, FILE_PATTERN) for name in typed(fields["libraries"], list)),
            symbols={printable(family): parse_version(text) for family, text in fields["symbols"].items()},
        )
        return known._replace(unknown=beyond(known.to_json(), fields))


@lru_cache(maxsize=256)
def _stored_arch(name: str) -> Arch:
    major, minor, suffix = formats.split_arch(name)
    return Arch(major, minor, suffix if suffix in SUFFIXES else "")


@lru_cache(maxsize=256)
def describe_hardware(archs: tuple[Arch, ...], cpu_level: int | None) -> str:
    parts = [archs and f"GPU {format_archs(archs)}", cpu_level and level_name(cpu_level)]
    return ", ".join(str(part) for part in parts if part) or "any hardware"


class Provenance(NamedTuple):
    """Recorded. A node never compares it with itself."""

    version: str  # of the provider's package
    recipe: str  # a digest of sources and flags: equal recipes give interchangeable binaries
    compiler: str
    nvcc: str
    flags: dict[str, list[str]]
    checks: tuple[str, ...]  # "audited", "loaded", then what was run, such as "ran fp32", and the mends
    mixed: bool = False  # built for a node that mixes GPUs, so with the features of the oldest
    generation: int = 0  # how many builds of this op had been revoked, so that a rebuild gets a new id

    @property
    def proof(self) -> str:
        """The most that was shown to work, and what was mended."""
        ran = [removeprefix(check, "ran ") for check in self.checks if check.startswith("ran ")]
        notes = [check for check in self.checks if check.startswith((MENDED, EDITED, BROKEN_CHECK, _KNOWN_DEFECT))]
        how = f" {EMULATED}" if EMULATED in self.checks else ""
        not_run = f"loaded{how}, not run" if "loaded" in self.checks else "not loaded"
        return "; ".join([f"ran {', '.join(ran)}{how}" if ran else not_run, *notes])

    def to_json(self, format: Format) -> Document:
        fields = fields_of(self, tuple(name for name in formats.PROVENANCE_FIELDS if name != FIRST.version_field))
        return {**fields, format.version_field: self.version, "checks": list(self.checks)}

    @classmethod
    def parse(cls, fields: Document, format: Format = FIRST) -> Provenance:
        return cls(
            version=printable(fields[format.version_field]),
            recipe=printable(fields["recipe"]),
            compiler=printable(fields["compiler"]),
            nvcc=printable(fields["nvcc"]),
            flags=typed(fields["flags"], dict),
            checks=tuple(map(printable, typed(fields["checks"], list))),
            mixed=typed(fields["mixed"], bool),
            generation=typed(fields["generation"], int),
        )


class Content(NamedTuple):
    """What a file must hold."""

    sha256: str
    size: int

    def to_json(self) -> Document:
        return fields_of(self, formats.CONTENT_FIELDS)

    @classmethod
    def parse(cls, fields: Document) -> Content:
        if not 0 <= typed(fields["size"], int) <= MAX_ARTIFACT_BYTES:
            raise ValueError("a file is larger than 1 GiB")
        return cls(matching(fields["sha256"], SHA256_PATTERN), fields["size"])


class Manifest(NamedTuple):
    identity: Identity
    requirements: Requirements
    provenance: Provenance
    files: dict[str, Content]  # the binary, and any library that travels with it
    loads_first: tuple[str, ...] = ()  # ops that DeepSpeed loads before this one

    @property
    def main_file(self) -> str:
        """The file that every load reads, and by whose bytes a revocation goes."""
        stack = self.identity.stack
        return stack.format.main_file(stack.provider, self.identity.op)

    def to_json(self) -> Document:
        format = self.identity.stack.format
        return {
            **_stated(format),
            "identity": self.identity.to_json(),
            "requirements": self.requirements.to_json(),
            "provenance": self.provenance.to_json(format),
            "files": {name: content.to_json() for name, content in self.files.items()},
            "loads_first": list(self.loads_first),
        }

    @classmethod
    def parse(cls, fields: Document) -> Manifest:
        number = typed(fields.get("format", FIRST.number), int)
        format = next((each for each in formats.FORMATS if each.number == number), None)
        if format is None:
            raise ValueError(f"there is no format {number}")
        manifest = cls(
            Identity.parse(fields["identity"], format),
            Requirements.parse(fields["requirements"]),
            Provenance.parse(fields["provenance"], format),
            {matching(name, FILE_PATTERN): Content.parse(file) for name, file in fields["files"].items()},
            tuple(matching(op, OP_PATTERN) for op in typed(fields["loads_first"], list)),
        )
        if manifest.main_file not in manifest.files or MANIFEST_FILE in manifest.files:
            raise ValueError("the list of files is wrong")
        if sum(content.size for content in manifest.files.values()) > MAX_ARTIFACT_BYTES:
            raise ValueError("the files are larger than 1 GiB")
        return manifest


def _stated(format: Format) -> Document:
    """The first format's manifests and records do not state their number."""
    return {} if format is FIRST else {"format": format.number}


class Artifact(NamedTuple):
    """A manifest with its signatures. The id is a digest of both, so an artifact can never change."""

    id: str
    manifest: Manifest
    signatures: dict[str, str]  # by key id
    signed: Document  # the manifest as it was written

    @classmethod
    def of(cls, manifest: Manifest) -> Artifact:
        return cls.parse({"manifest": manifest.to_json(), "signatures": {}})

    @classmethod
    def parse(cls, fields: Document) -> Artifact:
        signed = fields["manifest"]
        signatures = {printable(key): typed(value, str) for key, value in fields["signatures"].items()}
        return cls(formats.artifact_id(signed, signatures), Manifest.parse(signed), signatures, signed)

    def to_json(self) -> Document:
        return {**_stated(self.stack.format), "manifest": self.signed, "signatures": self.signatures}

    def dump(self) -> bytes:
        return dump(**self.to_json())

    @property
    def message(self) -> bytes:
        """The bytes that a signature covers."""
        return self.stack.format.signed_bytes(self.signed)

    @property
    def project(self) -> str:
        return self.stack.format.project(self.signed)

    @property
    def wheel_filename(self) -> str:
        return self.stack.format.wheel_filename(self.signed, self.id)

    @property
    def folder_in_wheel(self) -> str:
        return self.stack.format.folder_in_wheel(self.signed, self.id)

    @property
    def marker_in_wheel(self) -> str:
        return self.stack.format.marker_in_wheel(self.id)

    @property
    def op(self) -> str:
        return self.manifest.identity.op

    @property
    def stack(self) -> Stack:
        return self.manifest.identity.stack

    def __str__(self) -> str:
        return f"{self.op} {self.id} ({self.manifest.requirements.hardware})"
