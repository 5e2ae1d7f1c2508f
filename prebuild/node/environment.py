"""A Python environment with torch and the providers' packages, read from its files. None is imported."""

from __future__ import annotations

import json
import os
import re
import struct
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..backports import removeprefix
from ..errors import DsprebuildError, UsageError
from ..machines import HOST
from ..model.document import fingerprint, typed
from ..model.manifest import DEEPSPEED, Stack
from ..model.support import OLDEST_CUDA, Versions, why_unsupported
from ..model.wheel import HOOK_FILE, HOOK_PROJECT
from ..providers.base import Provider
from ..versions import dotted, parse_version
from . import elf

_HOOK_MODULE = "dsprebuild.hook"
_TORCH_LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")
_TORCH_CUDA_LIBRARIES = ("libc10_cuda.so", "libtorch_cuda.so")

# Runs in the target's Python, which needs nothing of ours.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)  # before any import that the current folder could satisfy
import importlib.machinery, importlib.util, json, os
def folder(name):
    spec = importlib.util.find_spec(name)
    return spec and spec.origin and os.path.dirname(spec.origin)
print()
print(json.dumps(dict(python=sys.executable, prefix=sys.prefix, base_prefix=sys.base_prefix, path=sys.path,
    finders=[str(getattr(finder, "__module__", "")) for finder in sys.meta_path],
    suffix=importlib.machinery.EXTENSION_SUFFIXES[0], packages={name: folder(name) for name in sys.argv[1:]})))
"""


class Environment(NamedTuple):
    """This is an environment as one provider sees it. Of the `kinds` that are asked for, the first present is it."""

    python: str
    prefix: Path
    base_prefix: Path
    path: tuple[Path, ...]  # its `sys.path`
    torch: Path
    provider: Provider
    stack: Stack
    is_rocm: bool
    has_hook: bool = False  # Python started it. Where the environment is only read, its start-up file is in place.
    others: tuple[Provider, ...] = ()  # the environment's further providers

    @classmethod
    def current(cls, kinds: Sequence[type[Provider]], *, needs_first: bool = True) -> Environment:
        from importlib.machinery import EXTENSION_SUFFIXES
        from importlib.util import find_spec

        found: dict[str, Any] = {"python": sys.executable, "prefix": sys.prefix, "path": sys.path}
        specs = {name: find_spec(name) for name in _packages_of(kinds)}
        found["packages"] = {
            name: spec and spec.origin and os.path.dirname(spec.origin) for name, spec in specs.items()
        }
        found["finders"] = [getattr(finder, "__module__", "") for finder in sys.meta_path]
        return cls._of({**found, "base_prefix": sys.base_prefix, "suffix": EXTENSION_SUFFIXES[0]}, kinds, needs_first)

    @classmethod
    def probe(cls, python: str, kinds: Sequence[type[Provider]], *, needs_first: bool = True) -> Environment:
        """Ask a Python, or the one in a folder, where its packages are."""
        import subprocess

        python = os.path.expanduser(python)
        if os.path.isdir(python):
            python = os.path.join(python, "bin/python")
        if elf.machine_of(python) not in (None, HOST):  # This host cannot run it.
            return cls.at(Path(python).absolute().parent.parent, kinds, needs_first=needs_first)
        try:
            output = subprocess.run(
                [python, "-c", _PROBE, *_packages_of(kinds)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=60,
                check=True,
            ).stdout
            found = typed(json.loads(output.splitlines()[-1]), dict)
            typed(found["suffix"], str)
        except subprocess.TimeoutExpired as error:
            raise UsageError(
                f"{python} did not start within {error.timeout:.0f} seconds.",
                fix="Its machine or its filesystem may be overloaded: try again.",
            ) from None
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it does not behave as a Python 3"
            raise UsageError(
                f"Cannot run {python}: {reason}.",
                fix="Name the interpreter of your training environment, such as /opt/train/bin/python.",
            ) from None
        return cls._of(found, kinds, needs_first)

    @classmethod
    def at(cls, prefix: Path, kinds: Sequence[type[Provider]], *, needs_first: bool = True) -> Environment:
        """Read the environment in a folder without running any of its code."""
        for site in sorted({site.resolve() for site in prefix.glob("lib*/python3*/*-packages")}):
            for extension in site.glob("torch/_C.cpython-*.so"):
                found: dict[str, Any] = {"python": str(prefix / "bin/python"), "path": [site]}
                found["packages"] = {name: (site / name).is_dir() and site / name for name in _packages_of(kinds)}
                found["finders"] = [_HOOK_MODULE] if (site / HOOK_FILE).is_file() else []
                suffix = removeprefix(extension.name, "_C")
                return cls._of({**found, "prefix": prefix, "base_prefix": prefix, "suffix": suffix}, kinds, needs_first)
        raise UsageError(f"{prefix} has no torch in its own site-packages.", fix="Name an environment's folder.")

    @classmethod
    def _of(cls, found: Mapping[str, Any], kinds: Sequence[type[Provider]], needs_first: bool) -> Environment:
        python, packages = found["python"], found["packages"]
        if not packages["torch"] or (needs_first and not packages[kinds[0].imported_as]):
            raise _lacking(python, [name for name in _packages_of(kinds[:1]) if not packages[name]])
        abi = re.fullmatch(r"\.cpython-(3\d+[dt]*)-(\w+)-linux-gnu\.so", found["suffix"])
        if not abi:
            raise UsageError(f"{python} is not CPython 3.8 or newer on Linux with glibc.", fix="Use one that is.")
        torch = Path(packages["torch"])
        try:
            versions = assignments_in(torch / "version.py")
            stack = _stack(torch, versions, f"cp{abi[1]}", abi[2])
        except (OSError, ValueError, KeyError, struct.error) as error:
            raise UsageError(f"The torch in {torch} is incomplete ({error}).", fix="Install it again.") from None
        present = [kind for kind in kinds if packages[kind.imported_as]]
        provider, *others = (kind(Path(packages[kind.imported_as]), stack.machine) for kind in present)
        return cls(
            python=python,
            prefix=Path(found["prefix"]),
            base_prefix=Path(found["base_prefix"]),
            path=tuple(Path(entry) for entry in found["path"] if entry),
            torch=torch,
            provider=provider,
            stack=stack._replace(provider=provider.package),
            is_rocm="hip" in versions,
            has_hook=_HOOK_MODULE in found["finders"],
            others=tuple(others),
        )

    def of(self, provider: Provider) -> Environment:
        """Return the environment as this provider alone sees it."""
        return self._replace(provider=provider, stack=self.stack._replace(provider=provider.package), others=())

    def for_op(self, op: str) -> Environment:
        """Return the environment as the op's provider sees it."""
        return next((self.of(other) for other in self.others if op.startswith(other.op_prefix)), self)

    def available_ops(self, accelerator: str) -> list[str]:
        """Return the ops of all providers that can be built by their names."""
        return [op for provider in (self.provider, *self.others) for op in provider.available_ops(accelerator)]

    def default_ops(self, accelerator: str) -> list[str]:
        """Return the default set of all providers. An environment without DeepSpeed may have none, and is refused."""
        ops = [op for provider in (self.provider, *self.others) for op in provider.default_ops(accelerator)]
        if not ops and not self.provider.is_primary:
            error = _lacking(self.python, [DEEPSPEED])
            raise UsageError(error.cause, fix=f"{error.fix} `build --record` builds the extensions of other projects.")
        return ops

    @property
    def default_accelerator(self) -> str:
        """This is what to build for. A CUDA torch means cuda even with no GPU in sight, as on a login node."""
        if not self.provider.is_primary:  # One build serves jobs with and without GPUs, unless CUDA is too old.
            return "cuda" if parse_version(self.stack.cuda) >= OLDEST_CUDA else "cpu"
        return self.provider.chosen_accelerator or ("cuda" if self.stack.cuda else "cpu")

    @property
    def hook_problem(self) -> DsprebuildError | None:
        """This says why the environment's jobs would run without the hook."""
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
            fix="Install dsprebuild there; `dsprebuild pin` prints how.",
        )

    @property
    def older_hook(self) -> str:
        """This is the release of dsprebuild in the environment if it is older than ours, and otherwise empty."""
        from importlib.metadata import version

        folders = self.package_folders(f"{HOOK_PROJECT}-[0-9]*.dist-info")
        theirs = parse_version(folders[0].name.partition("-")[2]) if folders else ()
        return dotted(theirs) if theirs < parse_version(version(HOOK_PROJECT)) else ""

    def require_support(self, accelerator: str) -> None:
        stack = self.stack
        versions = Versions(
            system="Linux",
            machine=stack.machine,
            accelerator="rocm" if self.is_rocm else accelerator,
            python=parse_version(f"3.{stack.python[len('cp3') :]}"),
            torch=stack.torch,
            cuda=parse_version(stack.cuda),
        )
        if error := why_unsupported(versions):
            raise error
        self.provider.require_support()

    def package_folders(self, *patterns: str) -> Sequence[Path]:
        """Return folders that other packages install beside torch, such as `nvidia/*/lib`."""
        sites = dict.fromkeys([self.torch.parent, *self.path])
        return [folder for site in sites for pattern in patterns for folder in sorted(site.glob(pattern))]

    def __str__(self) -> str:
        return f"{self.provider.title} {self.provider.version}".rstrip() + f", {self.stack}"


def _packages_of(kinds: Sequence[type[Provider]]) -> list[str]:
    return list(dict.fromkeys(["torch", *(kind.imported_as for kind in kinds)]))


def _lacking(python: str, packages: Sequence[str]) -> UsageError:
    return UsageError(
        f"{python} has no {' and no '.join(packages)}.",
        fix=f"Install {' and '.join(packages)} there, or name your training environment with --python.",
    )


def assignments_in(module: Path) -> dict[str, str]:
    """Return the strings that a generated module assigns."""
    return dict(re.findall(r"""(?m)^(\w+)[^=\n]*=\s*['"]([^'"\n]*)['"]""", module.read_text("utf-8")))


def _stack(torch: Path, versions: dict[str, str], python: str, machine: str) -> Stack:
    cuda = versions.get("cuda", "")
    libraries = [torch / "lib" / name for name in _TORCH_LIBRARIES + (_TORCH_CUDA_LIBRARIES if cuda else ())]
    with elf.mapped(libraries[0]) as c10:
        # c10::Error's constructor takes a std::string, and its mangled name says which kind.
        cxx11_abi = c10.find(b"14SourceLocationENSt7__cxx11") >= 0
    build = fingerprint([elf.build_id(library) for library in libraries], 16)
    return Stack(python, machine, versions["__version__"], cuda, cxx11_abi, build)
