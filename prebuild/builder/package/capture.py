"""This module learns from a package's own `setup.py` what it would compile, and what else its wheel would hold."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import ninja

from ...accelerators.arch import Arch, format_archs
from ...cache.contents import executables_in
from ...errors import BuildError
from ...messages import say
from ...model.cpu import march_of
from ...model.package import Spec
from ...node.hashing import content_of
from ...providers.package.known import DEFAULT_VARIABLES
from ...providers.package.steps import Step
from ...resolver.packages import digest_of
from ..compile import run_logged
from ..toolchain import Toolchain
from .scripts import recorder
from .source import Source, copy_source

ROOT = "${root}"  # It stands for the folder of one run, so that a step is the same in every run.
_SCRIPTS = Path(recorder.__file__).parent
_SECONDS = 1800
# Python needs these to start and to find its packages. Any other variable could steer the build unrecorded.
_KEPT = ("HOME", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE")
_FIXED = {
    "DSPREBUILD_DISABLE": "1",
    "LC_ALL": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "CCACHE_DISABLE": "1",  # It would keep the recorder's outputs as objects.
    "TORCH_NO_COMPILER_WRAPPER": "1",
    # The programs that a setup.py starts get no network either.
    "PIP_NO_INDEX": "1",
    "GIT_ALLOW_PROTOCOL": "file",
    **dict.fromkeys(["http_proxy", "https_proxy", "all_proxy"], "offline://"),
}


class Captured(NamedTuple):
    """A package's wheel, with a step in the place of each binary."""

    folder: Path  # where it is unpacked
    binaries: dict[str, Step]  # by their paths in it
    others: dict[str, str]  # the digests of its other files, and of the source as setup.py has left it

    @property
    def steps(self) -> list[Step]:
        return list(dict.fromkeys(step for link in self.binaries.values() for step in link.walk()))

    def is_like(self, other: Captured) -> bool:
        ours, theirs = ({name: step.without_archs() for name, step in each.binaries.items()} for each in (self, other))
        return (ours, self.others) == (theirs, other.others)


class Setup(NamedTuple):
    """A package's `setup.py`, ready to run in `root`."""

    spec: Spec
    source: Source
    python: str
    tools: Sequence[Path]  # folders with the modules that it imports and the environment lacks
    toolchain: Toolchain
    cpu_level: int  # It stands in for the build host's.
    root: Path
    log: Path

    def capture(self, gpus: Sequence[Arch]) -> Captured:
        """Return the one build that suits all the GPUs. Its steps name each arch that the package named for any."""
        captures = [self._run(gpu, {}) for gpu in gpus] or [self._run(None, {})]
        if not all(map(captures[0].is_like, captures)):
            say(f"Note: {self.spec} fits its code to one GPU. This wheel is for several, so it gets the general code.")
            captures = [self._run(gpu, {"TORCH_CUDA_ARCH_LIST": format_archs(gpus)}) for gpu in gpus]
        if not all(map(captures[0].is_like, captures)):
            raise BuildError(
                f"its setup.py builds different code for each of the GPUs {format_archs(gpus)}, and a wheel holds one.",
                fix="Build it for one arch at a time, and give each kind of node an environment of its own.",
            )
        links = {name: _merged([each.binaries[name] for each in captures]) for name in captures[0].binaries}
        return captures[-1]._replace(binaries=links)

    def _run(self, gpu: Arch | None, variables: Mapping[str, str]) -> Captured:
        shutil.rmtree(self.root, ignore_errors=True)
        copy_source(self.source.folder, self.root / "source")
        request = {
            "gpu": gpu[:2] if gpu else [],
            "our_archs": variables.get("TORCH_CUDA_ARCH_LIST", ""),
            "tools": list(map(str, self.tools)),
            "sources": str(self.root / recorder.SOURCES),
            "root": str(self.root),
        }
        command = [self.python, str(_SCRIPTS / "run_setup.py"), json.dumps(request)]
        kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
        variables = {
            **kept,
            **DEFAULT_VARIABLES,
            **variables,
            **dict(self.spec.variables),
            **_FIXED,
            **self._stand_ins(),
        }
        project = self.root / "source" / self.source.subdirectory
        status, printed = run_logged(command, project, variables, self.log, _SECONDS)
        if status:
            last = [line for line in printed if line.strip()][-1:] or [f"exit status {status}"]
            raise BuildError(f"its setup.py failed: {last[0].strip()[:500]}")
        with ZipFile(next(self.root.glob("*.whl"))) as wheel:
            wheel.extractall(self.root / "wheel")
            for name in executables_in(wheel):
                (self.root / "wheel" / name).chmod(0o755)
        return self._read(self.root / "wheel")

    def _stand_ins(self) -> dict[str, str]:
        """Put the recorder in each compiler's place, and return the variables that lead to it."""
        compiler, toolkit = self.toolchain
        programs = {"bin/gcc": compiler.c_compiler, "bin/g++": compiler.path}
        variables = {"CC": f"{self.root}/bin/gcc", "CXX": f"{self.root}/bin/g++", "TMPDIR": str(self.root)}
        if toolkit:
            programs["cuda/bin/nvcc"] = toolkit.nvcc
            variables["CUDA_HOME"] = f"{self.root}/cuda"
        [march] = compiler.spelled([f"-march={march_of(self.cpu_level)}"])
        for name, real in programs.items():
            arguments = [Path(name).name, str(real), str(self.root), march]
            command = shlex.join([sys.executable, "-IS", recorder.__file__, *arguments])
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.root / name).chmod(0o755)
        (self.root / "bin/cc").symlink_to("gcc")
        (self.root / "bin/c++").symlink_to("g++")
        (self.root / recorder.SOURCES).touch()
        (self.root / recorder.CPU_FLAGS).touch()
        if toolkit:
            (self.root / "cuda/include").symlink_to(toolkit.headers)
        path = [f"{self.root}/bin", f"{self.root}/cuda/bin", ninja.BIN_DIR, os.path.dirname(self.python), os.defpath]
        return {**variables, "PATH": ":".join(path)}

    def _read(self, folder: Path) -> Captured:
        captured = Captured(folder, {}, {"": digest_of(self.root / "source")})
        for file in sorted(each for each in folder.rglob("*") if each.is_file()):
            name, data = str(file.relative_to(folder)), file.read_bytes()
            if data.startswith(recorder.MAGIC):
                text = data[len(recorder.MAGIC) :].decode().replace(json.dumps(str(self.root))[1:-1], ROOT)
                captured.binaries[name] = Step.parse(json.loads(text))
            elif data.startswith((b"\x7fELF", b"!<arch>")):
                raise foreign_code(f"its wheel holds {name}")
            elif not name.endswith(".dist-info/RECORD"):
                captured.others[name] = content_of(data).sha256
        return captured


def foreign_code(finding: str) -> BuildError:
    fix = "Have its setup.py call $CC, $CXX and $CUDA_HOME/bin/nvcc, and delete what earlier builds have left."
    return BuildError(f"{finding}, a binary that our compilers have not made.", fix=fix)


def _merged(alike: Sequence[Step]) -> Step:
    """Return the step with the archs of all, since a package may name just that of the GPU that it sees."""
    places = zip(*(step.words for step in alike))
    words = tuple(_merged(place) if isinstance(place[0], Step) else place[0] for place in places)
    return alike[0]._replace(words=words, archs=tuple(sorted({arch for step in alike for arch in step.archs})))
