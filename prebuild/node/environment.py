"""A Python environment with torch, read from its files. None of its packages is imported."""

from __future__ import annotations

import os
import re
import shlex
import struct
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from ..accelerators import KNOWN_ACCELERATORS, accelerator_with
from ..errors import DsprebuildError, UsageError
from ..lazy import NamedTuple
from ..model import HOOK_FILE, HOOK_PROJECT
from ..model.document import fingerprint
from ..model.manifest import Stack
from ..model.providers import PROVIDERS, ProviderKind, kind_of
from ..model.support import OLDEST_CUDA, Versions, why_unsupported
from ..versions import dotted, parse_version
from . import elf

HOOK_MODULE = "dsprebuild.hook"
PACKAGES = {"torch", *(kind.imported_as for kind in PROVIDERS.values() if kind.imported_as)}
_TORCH_LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")
_TORCH_CUDA_LIBRARIES = ("libc10_cuda.so", "libtorch_cuda.so")


class Environment(NamedTuple):
    python: str
    prefix: Path
    base_prefix: Path
    path: tuple[Path, ...]  # its `sys.path`
    torch: Path
    abi: str  # Python's tag, such as cp311
    machine: str
    torch_version: str
    cuda: str  # empty for a CPU-only torch
    cxx11_abi: bool
    torch_build: str  # a digest of the build IDs of torch's libraries
    roots: Mapping[str, Path]  # the folder of each provider's package that it has, by the provider's name
    foreign_accelerator: str = ""  # the one that torch was built for, if we do not support it
    has_hook: bool = False  # Python started it. Where the environment is only read, its start-up file is in place.

    @property
    def providers(self) -> list[ProviderKind]:
        return [PROVIDERS[name] for name in self.roots]

    def stack(self, provider: str) -> Stack:
        return Stack(self.abi, self.machine, self.torch_version, self.cuda, self.cxx11_abi, self.torch_build, provider)

    def key_of(self, op: str) -> str:
        """Return the name of the folders, in a cache and in a store, that hold this op for this environment."""
        return self.stack(kind_of(op).name).key

    @property
    def key(self) -> str:
        """One of its stacks' keys, for where any will do."""
        return self.stack(self.providers[0].name).key

    def version_of(self, provider: str) -> str:
        """Return the release of a provider's package. A checkout that was never installed does not state it."""
        if not (place := PROVIDERS[provider].version_at):
            return ""
        try:
            return assignments_in(self.roots[provider] / place[0])[place[1]]
        except (OSError, KeyError):
            return "unknown"

    @property
    def python_version(self) -> str:
        return "3." + self.abi[len("cp3") :].rstrip("dt")

    @property
    def chosen_accelerator(self) -> str | None:
        """The accelerator that the user has told a package to use."""
        return next(filter(None, (os.environ.get(kind.accelerator_variable) for kind in self.providers)), None)

    @property
    def default_accelerator(self) -> str:
        """What to build for. A CUDA torch means cuda even with no GPU in sight, as on a login node."""
        return self.chosen_accelerator or (accelerator_with(self.cuda))

    def accelerator_for(self, provider: ProviderKind, requested: str = "") -> str:
        """Return the accelerator under which a provider's ops are kept. Most have one build for all jobs."""
        if provider.accelerator_variable:
            return requested or self.default_accelerator
        return accelerator_with(parse_version(self.cuda) >= OLDEST_CUDA)

    @property
    def hook_problem(self) -> DsprebuildError | None:
        """The reason why jobs here would run without the hook, or None."""
        if self.has_hook:
            return None
        if site := next((site for site in self.path if os.path.isfile(site / HOOK_FILE)), None):
            return DsprebuildError(
                f"{self.python} does not start dsprebuild's hook from {site}, so its jobs compile.",
                fix="Python runs .pth files only in site-packages, not on PYTHONPATH. Install dsprebuild into the "
                "environment, or start your script with `import dsprebuild.hook; dsprebuild.hook.install()`.",
            )
        return DsprebuildError(
            f"dsprebuild is not installed for {self.python}, so its jobs compile.",
            fix=f"Run `dsprebuild fix --python {shlex.quote(self.python)}`.",
        )

    @property
    def site_wheel(self) -> str:
        """The version of its dsprebuild if that is a site's wheel, and otherwise empty."""
        folders = self.package_folders(f"{HOOK_PROJECT}-[0-9]*+site.*.dist-info")
        return folders[0].stem.partition("-")[2] if folders else ""

    @property
    def older_hook(self) -> str:
        """The release of dsprebuild in the environment if it is older than ours, and otherwise empty."""
        from importlib.metadata import version

        folders = self.package_folders(f"{HOOK_PROJECT}-[0-9]*.dist-info")
        theirs = parse_version(folders[0].name.partition("-")[2]) if folders else ()
        return dotted(theirs) if theirs < parse_version(version(HOOK_PROJECT)) else ""

    def require_support(self, accelerator: str) -> None:
        """Raise a UsageError if nothing can be built for this Python and torch. Each provider judges its package."""
        versions = Versions(
            system="Linux",
            machine=self.machine,
            accelerator=self.foreign_accelerator or accelerator,
            python=parse_version(self.python_version),
            torch=self.torch_version,
            cuda=parse_version(self.cuda),
        )
        if error := why_unsupported(versions):
            raise error

    def package_folders(self, *patterns: str) -> Sequence[Path]:
        """Return folders that other packages install beside torch, such as `nvidia/*/lib`."""
        sites = dict.fromkeys([self.torch.parent, *self.path])
        return [folder for site in sites for pattern in patterns for folder in sorted(site.glob(pattern))]

    def __str__(self) -> str:
        releases = [kind.describe(self.version_of(kind.name)) for kind in self.providers if kind.version_at]
        return ", ".join([*dict.fromkeys(releases), str(self.stack(""))])


def current_environment() -> Environment:
    specs = {name: find_spec(name) for name in PACKAGES}
    packages = {name: os.path.dirname(spec.origin) if spec and spec.origin else None for name, spec in specs.items()}
    finders = [getattr(finder, "__module__", "") for finder in sys.meta_path]
    return environment_of(
        sys.executable, sys.prefix, sys.base_prefix, sys.path, EXTENSION_SUFFIXES[0], packages, finders
    )


def environment_of(
    python: str,
    prefix: str | Path,
    base_prefix: str | Path,
    path: Sequence[str | Path],
    suffix: str,
    packages: Mapping[str, str | Path | None],
    finders: Sequence[str],
) -> Environment:
    """Read the environment of a Python, given the suffix of its extensions, its packages and its import finders."""
    if not (folder := packages["torch"]):
        raise lacking(python, "torch")
    if not (abi := re.fullmatch(r"\.cpython-(3\d+[dt]*)-(\w+)-linux-gnu\.so", suffix)):
        raise UsageError(f"{python} is not CPython 3.8 or newer on Linux with glibc.", fix="Use one that is.")
    torch = Path(folder)
    try:
        versions = assignments_in(torch / "version.py")
        torch_version, cuda = versions["__version__"], versions.get("cuda", "")
        libraries = [torch / "lib" / name for name in _TORCH_LIBRARIES + (_TORCH_CUDA_LIBRARIES if cuda else ())]
        with elf.mapped(libraries[0]) as c10:
            # c10::Error's constructor takes a std::string, and its mangled name says which kind.
            cxx11_abi = c10.find(b"14SourceLocationENSt7__cxx11") >= 0
        torch_build = fingerprint([elf.build_id(library) for library in libraries], 16)
    except (OSError, ValueError, KeyError, struct.error) as error:
        raise UsageError(f"The torch in {torch} is incomplete ({error}).", fix="Install it again.") from None
    foreign = [each for each in KNOWN_ACCELERATORS.values() if not each.is_supported]
    return Environment(
        python=python,
        prefix=Path(prefix),
        base_prefix=Path(base_prefix),
        path=tuple(Path(entry) for entry in path if entry),
        torch=torch,
        abi=f"cp{abi[1]}",
        machine=abi[2],
        torch_version=torch_version,
        cuda=cuda,
        cxx11_abi=cxx11_abi,
        torch_build=torch_build,
        roots={name: Path(root) for name, kind in PROVIDERS.items() if (root := packages.get(kind.imported_as))},
        foreign_accelerator=next((each.name for each in foreign if each.torch_field in versions), ""),
        has_hook=HOOK_MODULE in finders,
    )


def lacking(python: str, package: str) -> UsageError:
    return UsageError(
        f"{python} has no {package}.", fix=f"Install {package} there, or name your training environment with --python."
    )


def assignments_in(module: Path) -> dict[str, str]:
    """Return the strings that a generated module assigns."""
    return dict(re.findall(r"""(?m)^(\w+)[^=\n]*=\s*['"]([^'"\n]*)['"]""", module.read_text("utf-8")))
