"""Compiles code that we don't know as its job would, and observes what goes into it.

It is compiled file by file, where it lies, with torch's flags and the job's variables.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..accelerators.arch import Arch
from ..errors import BuildError
from ..machines import HOST, MACHINES
from ..messages import say
from ..model.recipe import Flags, JobCall, Observation, Recipe, Source
from ..model.toolchain import CUDA, LIBRARIES, LOCAL, PYTHON, SEARCH_VARIABLES, SYSTEM, is_cuda_header
from ..providers.loading import Unservable
from ..text import count
from .audit import read_binary
from .compile import compile_each, first_error, reported_by_compiler, run_compiler
from .cuda.nvcc import gencode
from .dependencies import CudaHeaders, DependencyFinder
from .finishing import Linked
from .plan import Build
from .toolchain import Toolchain
from .toolchain.runtime import ARCHIVE
from .toolchain.tools import SYSTEM_LIBRARIES, USR_INCLUDE, Compiler
from .tree import CRYPT_HEADER
from .workshop import Workshop

_DEBIANS_PYTHON = f"{MACHINES[HOST].triplet}/python3*"
# These variables would change a binary. The compilers get the job's values of them, and never ours.
_STEERING = ("NVCC_", "PTXAS_FLAGS", "CUDAFE_FLAGS", "INCLUDES", "LD_RUN_PATH", *SEARCH_VARIABLES)
# The programs around these look only for their own parts.
_READERS = re.compile(r"cc1|cc1plus|(.*-)?(as|ld(\.\w+)?)")


class ObservedCompiler(NamedTuple):
    workshop: Workshop
    job: JobCall
    python_headers: Path

    def compile(self, build: Build) -> Linked:
        """Raise a BuildError if it does not compile, and Unservable if its inputs can't be told."""
        chooser, glibcxx = self.workshop.chooser, self.workshop.host.libraries.symbol_version("GLIBCXX")
        toolkit = chooser.toolkit() if f"{CUDA}/include" in build.recipe.cxx_flags else None
        return self._compile(build, Toolchain(chooser.jobs_compiler(toolkit, glibcxx), toolkit))

    def _compile(self, build: Build, toolchain: Toolchain, sought: frozenset[str] = frozenset()) -> Linked:
        scratch, log = self.workshop.folder.fresh_folder().absolute(), self.workshop.folder.log
        commands = _Commands(
            toolchain, self.workshop.finder(toolchain, self.python_headers), build.recipe, sought, scratch
        )
        variables = commands.variables(self.job.variables, CudaHeaders(self.workshop.environment))
        watcher = _Watcher(toolchain.compiler, scratch, self.job.folder, variables, log)
        objects = [scratch / f"{number}.o" for number in range(len(build.recipe.sources))]
        files = [
            (source.path, partial(watcher.run, commands.compile(source, build.archs, output)))
            for source, output in zip(build.recipe.sources, objects)
        ]
        jobs = self.workshop.jobs()
        say(f"Compiling with {toolchain}, {count(jobs, 'job')}. Log: {log}")
        try:
            compile_each(files, jobs)
        except BuildError:
            # NVIDIA packages some headers apart from nvcc. They are installed only once a compile has missed them.
            missed = _cuda_headers_missed(watcher.take_lookups()) if toolchain.toolkit else frozenset()
            if missed <= sought:
                raise
            return self._compile(build, toolchain, sought | missed)
        compiling = watcher.take_lookups()
        reported = {file for each in objects for file in reported_by_compiler(Path(f"{each}.d"))}
        watcher.require_seen([*reported, *map(str, objects)], compiling)
        watcher.run(commands.link(objects, binary := scratch / f"{build.op}.so"))
        watcher.require_seen(map(str, objects), linking := watcher.take_lookups())

        lookups, linkage = {**compiling, **linking}, read_binary(binary)
        found, run_paths = {path: bool(stamp) for path, stamp in lookups.items()}, linkage.search_paths + linkage.needed
        inputs = self.job.inputs_of(Observation(found, commands.folders(), binary.read_bytes(), run_paths))
        _require_unchanged({path: stamp for path, stamp in lookups.items() if not path.startswith(f"{scratch}/")})
        shared = {path: Path(path) for path, stamp in linking.items() if stamp and ".so" in os.path.basename(path)}
        dependencies = commands.dependencies._replace(libraries={**commands.dependencies.libraries, **shared})
        identity = build.identity._replace(inputs=inputs)
        return Linked(build._replace(identity=identity), binary, dependencies, toolchain)


def _cuda_headers_missed(lookups: dict[str, int]) -> frozenset[str]:
    found = {os.path.basename(path) for path, stamp in lookups.items() if stamp}
    names = set(map(os.path.basename, lookups)) - found
    return frozenset(name for name in names if name.endswith(".h") and is_cuda_header(name))


class _Commands:
    """The commands with which our toolchain stands in for a job's. They add only what a job without one lacks."""

    def __init__(
        self, toolchain: Toolchain, finder: DependencyFinder, recipe: Recipe, sought: Collection[str], scratch: Path
    ) -> None:
        """`sought` names the headers of CUDA's that an earlier try did not find."""
        self._compiler, self._toolkit = toolchain
        self._recipe, self._scratch, self._python = recipe, scratch, finder.python_headers
        self.dependencies = finder.cuda_parts(sought, recipe.link_flags)
        self._lent = scratch / "include"
        self._lent.mkdir()
        self._lent_files = dict(reversed(list(self._headers_to_lend())))
        for name, target in self._lent_files.items():
            (self._lent / name).parent.mkdir(exist_ok=True)
            (self._lent / name).symlink_to(target)
        if self._compiler.is_managed:
            (self._lent / "crypt.h").write_bytes(CRYPT_HEADER)
        # An empty folder ends each variable's list, and so shows which names a compile looks for there.
        self._ends = {name: scratch / name / "lib" for name in SEARCH_VARIABLES}
        for folder in self._ends.values():
            folder.mkdir(parents=True)
            folder.with_name("lib64").symlink_to(folder)
        variables = self._compiler.variables.items()
        self._variables = {name: value for name, value in variables if not name.startswith(_STEERING)}

    def variables(self, of_job: Mapping[str, str], cuda_headers: CudaHeaders) -> dict[str, str]:
        variables = {**self._variables, **of_job, "TMPDIR": str(self._scratch)}
        for name, end in self._ends.items():
            listed = of_job[name].split(":") if name in of_job else []
            # A loaded module may name another CUDA's headers. The system's g++ ignores its own folder here.
            kept = [each for each in listed if Path(each) != USR_INCLUDE and not cuda_headers.are_foreign(Path(each))]
            variables[name] = ":".join([*kept, str(end)])
        return variables

    def compile(self, source: Source, archs: Collection[Arch], output: Path) -> Flags:
        compiler, toolkit = str(self._compiler.path), self._toolkit
        start = (compiler, *self._recipe.cxx_flags)
        if source.is_cuda and toolkit:
            start = (str(toolkit.nvcc), "-ccbin", compiler, *self._recipe.nvcc_flags, *gencode(archs))
        cuda = toolkit.headers if toolkit and toolkit.has_own_folders else self._lent
        folders = {PYTHON: self._python, f"{CUDA}/include": cuda}
        words = self._compiler.spelled(str(folders.get(word, word)) for word in start)
        return (*words, "-isystem", str(self._lent), "-MD", "-MF", f"{output}.d", "-c", source.path, "-o", str(output))

    def link(self, objects: Collection[Path], output: Path) -> Flags:
        compiler, libraries = self._compiler, self.dependencies.libraries
        compiler.write_specs(specs := self._scratch / "specs")
        words = [str(compiler.path), f"-specs={specs}", *map(str, objects)]
        if compiler.runtime:
            words += [f"-L{compiler.runtime}", f"-Wl,--exclude-libs,{ARCHIVE},--enable-new-dtags"]
        for word in self._recipe.link_flags:
            if word.startswith(f"-L{CUDA}"):
                words += [f"-L{folder}" for folder in self._toolkit_libraries]
            else:
                words.append(str(libraries.get(word[2:], word)) if word.startswith("-l") else word)
        words += ["-Wl,-rpath,$ORIGIN"] if self.dependencies.travelling else []
        return (*words, *SYSTEM_LIBRARIES, "-o", str(output))

    def folders(self) -> dict[str, str]:
        """Return the toolchain's folders, each with the place that it stands for, or with none if all in it is ours."""
        compiler, toolkit = self._compiler, self._toolkit
        folders = dict.fromkeys([*compiler.library_folders(self._variables), *self._toolkit_libraries], LIBRARIES)
        ours = [self._scratch, *self._lent_files.values(), *self.dependencies.libraries.values()]
        folders.update(dict.fromkeys([*ours, *([compiler.runtime.parent] if compiler.runtime else [])], ""))
        for folder in compiler.include_folders(self._variables):
            is_compilers = {"c++", "gcc"}.intersection(Path(os.path.normpath(folder)).parts[-6:])
            folders[folder] = "" if is_compilers else LOCAL if folder.parent.name == "local" else SYSTEM
        if toolkit and toolkit.has_own_folders:
            folders[toolkit.headers] = CUDA
        folders.update({self._python: PYTHON, **{end: f"${name}" for name, end in self._ends.items()}})
        return {str(folder): place for folder, place in folders.items()}

    @property
    def _toolkit_libraries(self) -> list[Path]:
        folders = self._toolkit.own_library_folders if self._toolkit else ()
        return [folder for folder in folders if folder.name != "stubs"]

    def _headers_to_lend(self) -> Iterator[tuple[str, Path]]:
        """Yield those of Python's and CUDA's headers that lie among others, which the job would not see."""
        cuda_folders = list(self.dependencies.include_folders)
        if self._compiler.is_managed:
            yield from ((str(each.relative_to(USR_INCLUDE)), each) for each in USR_INCLUDE.glob(_DEBIANS_PYTHON))
            cuda_folders[:0] = [USR_INCLUDE] if self._toolkit and not self._toolkit.has_own_folders else []
        for folder in cuda_folders:
            yield from ((each.name, each) for each in folder.iterdir() if is_cuda_header(each.name))


class _Watcher:
    """It runs compilers, and learns which paths the preprocessor, the assembler and the linker looked for."""

    def __init__(self, compiler: Compiler, scratch: Path, folder: str, variables: Mapping[str, str], log: Path) -> None:
        """Commands run in `folder`, and see just these variables."""
        self._folder, self._variables, self._log = folder, variables, log
        self._library, self._notes = scratch / "watch.so", scratch / "lookups"
        self._notes.touch()
        source = str(Path(__file__).with_name("watch.c"))
        words = ["-xc", "-O1", "-shared", "-fPIC", "-nodefaultlibs", source, "-lc", "-ldl", "-o", str(self._library)]
        printed = compiler.ask(*words)
        if not self._library.is_file():
            raise BuildError(f"{compiler.path} cannot compile C: {first_error(printed.splitlines())}")

    def run(self, command: Sequence[str]) -> None:
        """Raise a BuildError with the command's first error, if it fails."""
        with self._library.open("rb") as library:
            # LD_PRELOAD can't hold a path with a space. ccache would answer without running the compiler.
            preloaded = f"/proc/self/fd/{library.fileno()} {self._variables.get('LD_PRELOAD', '')}"
            watching = {"LD_PRELOAD": preloaded, "DSPREBUILD_LOOKUPS": str(self._notes), "CCACHE_DISABLE": "1"}
            variables = {**self._variables, **watching}
            run_compiler(command, self._folder, variables, self._log, [library.fileno()])

    def take_lookups(self) -> dict[str, int]:
        """Return the paths that were looked for since the last call, each with a stamp of its file or else 0."""
        notes = [os.fsdecode(note).split(" ", 2) for note in set(self._notes.read_bytes().split(b"\0")) if note]
        self._notes.write_bytes(b"")
        lookups: dict[str, int] = {}
        for program, stamp, path in notes:
            if _READERS.fullmatch(program):
                path = os.path.join(self._folder, path)
                lookups[path] = int(stamp) if lookups.get(path, int(stamp)) == int(stamp) else -1
        return lookups

    def require_seen(self, files: Iterable[str], lookups: Mapping[str, int]) -> None:
        """A program that is linked statically, or that runs on another host, is not watched."""
        seen = {os.path.realpath(path) for path in lookups}
        for file in files:
            if os.path.realpath(os.path.join(self._folder, file)) not in seen:
                raise Unservable(f"the compiler used {file} in a way that can't be observed")


def _require_unchanged(lookups: Mapping[str, int]) -> None:
    for path, stamp in lookups.items():
        if stamp != (os.stat(path).st_ctime_ns + 1 if os.path.isfile(path) else 0):
            raise Unservable(f"{path} changed during the build")
