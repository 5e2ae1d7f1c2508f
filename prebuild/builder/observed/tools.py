"""A toolchain, set up to take the place of a job's own. It adds only what a job without a toolchain lacks."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ...accelerators.arch import Arch
from ...machines import HOST, MACHINES
from ...model.recipe import Flags, Recipe, Source
from ...model.toolchain import CUDA, LIBRARIES, LOCAL, PYTHON, SEARCH_VARIABLES, SYSTEM, is_cuda_header
from ..cuda.headers import CudaHeaders
from ..cuda.nvcc import gencode
from ..dependencies import DependencyFinder
from ..toolchain import Toolchain
from ..toolchain.runtime import ARCHIVE
from ..toolchain.tools import SYSTEM_LIBRARIES, output_of
from ..tree import CRYPT_HEADER

_USR_INCLUDE = Path("/usr/include")
_DEBIANS_PYTHON = f"{MACHINES[HOST].triplet}/python3*"
# These variables would change a binary. The compilers get the job's values of them, and never ours.
_STEERING = ("NVCC_", "PTXAS_FLAGS", "CUDAFE_FLAGS", "INCLUDES", "LD_RUN_PATH", *SEARCH_VARIABLES)


class Tools:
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
            kept = [each for each in listed if Path(each) != _USR_INCLUDE and not cuda_headers.are_foreign(Path(each))]
            variables[name] = ":".join([*kept, str(end)])
        return variables

    def compile_command(self, source: Source, archs: Collection[Arch], output: Path) -> Flags:
        compiler, toolkit = str(self._compiler.path), self._toolkit
        start = (compiler, *self._recipe.cxx_flags)
        if source.is_cuda and toolkit:
            start = (str(toolkit.nvcc), "-ccbin", compiler, *self._recipe.nvcc_flags, *gencode(archs))
        cuda = toolkit.headers if toolkit and toolkit.headers != _USR_INCLUDE else self._lent
        folders = {PYTHON: self._python, f"{CUDA}/include": cuda}
        words = self._compiler.spelled(str(folders.get(word, word)) for word in start)
        return (*words, "-isystem", str(self._lent), "-MD", "-MF", f"{output}.d", "-c", source.path, "-o", str(output))

    def link_command(self, objects: Collection[Path], output: Path) -> Flags:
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
        search = output_of(compiler.path, "-print-search-dirs", variables=self._variables).partition("libraries: =")[2]
        folders = dict.fromkeys([*map(Path, search.strip().split(":")), *self._toolkit_libraries], LIBRARIES)
        ours = [self._scratch, *self._lent_files.values(), *self.dependencies.libraries.values()]
        folders.update(dict.fromkeys([*ours, *([compiler.runtime.parent] if compiler.runtime else [])], ""))
        for folder in compiler.include_folders(self._variables):
            is_compilers = {"c++", "gcc"}.intersection(Path(os.path.normpath(folder)).parts[-6:])
            folders[folder] = "" if is_compilers else LOCAL if folder.parent.name == "local" else SYSTEM
        if toolkit and toolkit.headers != _USR_INCLUDE:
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
            yield from ((str(each.relative_to(_USR_INCLUDE)), each) for each in _USR_INCLUDE.glob(_DEBIANS_PYTHON))
            cuda_folders[:0] = [_USR_INCLUDE] if self._toolkit and self._toolkit.headers == _USR_INCLUDE else []
        for folder in cuda_folders:
            yield from ((each.name, each) for each in folder.iterdir() if is_cuda_header(each.name))
