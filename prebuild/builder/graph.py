"""All the builds that the cache lacks go into one ninja graph.

An object's name is a digest of all that goes into it, and it is kept by rename. So a kept object is right: it
gets no edge, whichever op or other run made it. Every output is in the run's own scratch folder.
"""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ninja import ninja_syntax

from ..model.cpu import level_name
from ..model.document import fingerprint
from ..model.recipe import Flags, Source
from ..providers.sources import TORCH_HEADER, mentions
from . import shortcuts
from .build_folder import BuildFolder
from .capacity import extra_jobs
from .cuda.nvcc import gencode, thread_flags
from .dependencies import Dependencies
from .plan import Build
from .toolchain import Toolchain
from .toolchain.tools import SYSTEM_LIBRARIES
from .tree import SYSTEM_HEADERS, Tree

SECOND_TRY = "Trying again the plain way."
_NAME_WORD = "TORCH_EXTENSION_NAME"

# Precompiling torch's header costs about 1.3 files and halves each, so it pays from three files.
_FILES_PER_HEADER = 3
_EXTRA_THREADS = 3  # the most that an nvcc gets beyond the number of jobs

# gcc collects its garbage from 128 MB on. Waiting until 1.5 GB saves a fifth of the time, and changes no output.
_LAZY_COLLECTOR = ("--param=ggc-min-heapsize=1200000", "--param=ggc-min-expand=30")


class Edge(NamedTuple):
    output: str
    command: Flags  # without `-o OUTPUT`
    label: str
    inputs: tuple[str, ...] = ()
    header_flags: Flags = ()  # those of the precompiled header that it could use
    shortcut: Flags = ()  # flags that only save time; if the command fails with them, it runs without
    merged: tuple[str, ...] = ()  # sources that are compiled ahead of the command's own, in the same unit
    prelude: str = ""  # the file that includes those
    kept_as: str = ""  # where other runs find a copy of the output

    @property
    def is_cuda(self) -> bool:
        return self.output.endswith(".cu.o")

    @property
    def script(self) -> str:
        merging = ("-iquote", ".", "-Wno-deprecated", "-include", self.prelude) if self.merged else ()
        first = shlex.join([*self.command, *self.shortcut, *merging, "-o", self.output])
        steps = [f"{first} || {{ echo {SECOND_TRY}; {self._plain_script}; }}" if self.shortcut else first]
        if self.kept_as:
            draft = f"{self.output}.part"
            steps += [shlex.join(["cp", self.output, draft]), shlex.join(["mv", "-f", draft, self.kept_as])]
        return " && ".join(steps)

    @property
    def _plain_script(self) -> str:
        """Compile each source alone, and join the objects into the one that the link expects."""
        if not self.merged:
            return shlex.join([*self.command, "-o", self.output])
        *start, last = self.command
        parts = {f"{self.output}.{number}.o": source for number, source in enumerate([*self.merged, last])}
        commands = [[*start, source, "-o", part] for part, source in parts.items()]
        return " && ".join(map(shlex.join, [*commands, [start[0], "-r", "-nostdlib", *parts, "-o", self.output]]))


class Graph:
    """The graph's paths are relative to `folder`, in which the compilers run."""

    def __init__(self, build_folder: BuildFolder, tree: Tree, toolchain: Toolchain) -> None:
        self._build_folder = build_folder
        self._tree = tree
        self._toolchain = toolchain
        self._compiler = str(toolchain.compiler.path)
        self._sources = tree.root / tree.package
        self.edges: dict[str, Edge] = {}
        self.folder = tree.root
        self.scratch = tree.relative(build_folder.scratch())

    def add(self, build: Build, dependencies: Dependencies) -> str:
        """Add the edges that compile and link a build, and return the binary's path."""
        includes = [*map(self._tree.alias, dependencies.include_folders), SYSTEM_HEADERS]
        extra = tuple(word for folder in includes for word in ("-isystem", folder))
        units = shortcuts.units(self._sources, build.recipe.sources)
        objects = tuple(self._compile(build, unit, extra, dependencies.header_stamps) for unit in units)
        binary = f"{self.scratch}/{fingerprint([objects, build.op])}/{build.op}.so"
        command = (self._compiler, *objects, *self._link_flags(build, dependencies))
        self.edges[binary] = Edge(binary, command, f"link {build}", objects)
        return binary

    def needed_by(self, output: str) -> list[str]:
        """Return an output, after all the outputs that it waits for."""
        edge = self.edges.get(output)
        return [name for source in edge.inputs for name in self.needed_by(source)] + [output] if edge else []

    def write(self, jobs: int) -> str:
        """Write the ninja file, and return its path."""
        name = f"{self.scratch}/build.ninja"
        self._give_spare_jobs_to_nvcc(jobs)
        self._precompile_headers()
        with (self.folder / name).open("w", errors="surrogateescape") as file:
            ninja = ninja_syntax.Writer(file, width=10**6)  # type: ignore[arg-type]
            ninja.variable("builddir", self.scratch)
            ninja.rule("make", "$run", description="$out")
            # nvcc's edges are the longest, so they start first.
            for edge in sorted(self.edges.values(), key=lambda edge: not edge.is_cuda):
                variables = {"run": ninja_syntax.escape(edge.script)}
                ninja.build([edge.output], "make", list(edge.inputs), variables=variables)
        return name

    def _compile(self, build: Build, unit: Sequence[Source], extra: Flags, stamps: Sequence[str]) -> str:
        recipe, toolchain = build.recipe, self._toolchain
        source, files = unit[-1], sorted({file for each in unit for file in each.files})
        own = (*recipe.nvcc_flags, *gencode(build.archs)) if source.is_cuda else recipe.cxx_flags
        if not mentions(self._sources, files, _NAME_WORD):
            own = _without_name(own)
        own = toolchain.compiler.spelled(own)
        tools = str(toolchain if recipe.uses_cuda else toolchain.compiler)
        contents = [self._tree.mended_digests.get(file, build.identity.inputs[file]) for file in files]
        paths = [f"{self._tree.package}/{each.path}" for each in unit]
        stand_ins = shortcuts.stand_ins(self._sources, unit, self.folder / "torch")
        digest = fingerprint([tools, own, stand_ins, paths, contents, build.generation, *stamps])
        name = f"{digest}-{Path(source.path).name}.o"
        output = f"{self.scratch}/{name}"
        if output in self.edges or self._build_folder.reuse(name):
            return output
        program: Flags = (self._compiler, *_LAZY_COLLECTOR)
        header_flags: Flags = ()
        hardware = build.hardware if source.is_cuda else recipe.cpu_level and level_name(recipe.cpu_level)
        label = f"compile {', '.join(Path(path).name for path in paths)}" + (f" ({hardware})" if hardware else "")
        if source.is_cuda and toolchain.toolkit:
            program = (str(toolchain.toolkit.nvcc), "-ccbin", self._compiler, "-Xcompiler", ",".join(_LAZY_COLLECTOR))
        elif source.starts_with_torch:
            header_flags = tuple(flag for flag in _without_name(own) if not flag.startswith(("-I", "-W")))
            header_flags += ("-isystem", SYSTEM_HEADERS)
        command = (*program, *own, *extra, "-c", paths[-1])
        shortcut = (f"-I{self._tree.include_folder(stand_ins)}",) if source.includes_torch else ()
        prelude = f"{self._tree.include_folder({'unit.h': shortcuts.prelude(self._sources, unit)})}/unit.h"
        kept_as = self._tree.relative(self._build_folder.objects / name)
        self.edges[output] = Edge(
            output, command, label, (), header_flags, shortcut, tuple(paths[:-1]), prelude, kept_as
        )
        return output

    def _give_spare_jobs_to_nvcc(self, jobs: int) -> None:
        units = [edge for edge in self.edges.values() if edge.kept_as]
        cuda_units, toolkit = [edge for edge in units if edge.is_cuda], self._toolchain.toolkit
        if toolkit and cuda_units:
            spare = jobs - len(units)
            if len(cuda_units) < jobs:  # nvcc would outlast the other jobs, and leave their cores idle.
                spare = max(spare, min(_EXTRA_THREADS * len(cuda_units), extra_jobs(jobs)))
            threads = thread_flags(toolkit.version, spare, len(cuda_units))
            for edge in cuda_units:
                self.edges[edge.output] = edge._replace(shortcut=(*edge.shortcut, *threads))

    def _precompile_headers(self) -> None:
        users = Counter((edge.header_flags, edge.shortcut) for edge in self.edges.values() if edge.header_flags)
        for edge in list(self.edges.values()):
            if users[edge.header_flags, edge.shortcut] >= _FILES_PER_HEADER:
                header = f"{self.scratch}/{fingerprint([edge.header_flags, edge.shortcut])}.h"
                (self.folder / header).write_text(f"#include <{TORCH_HEADER}>\n")
                command = (self._compiler, *_LAZY_COLLECTOR, *edge.header_flags, "-x", "c++-header", header)
                output = f"{header}.gch"
                self.edges[output] = Edge(output, command, f"precompile {TORCH_HEADER}", shortcut=edge.shortcut)
                shortcut = (*edge.shortcut, "-include", header, "-Winvalid-pch")
                self.edges[edge.output] = edge._replace(shortcut=shortcut, inputs=(output,))

    def _link_flags(self, build: Build, dependencies: Dependencies) -> Sequence[str]:
        compiler = self._toolchain.compiler
        compiler.write_specs(self._build_folder.scratch() / "specs")
        linking = [f"-specs={self.scratch}/specs", "-s", "-Wl,--as-needed,--gc-sections,--build-id=sha1", "-Ltorch/lib"]
        if compiler.runtime:
            linking += [f"-L{self._tree.alias(compiler.runtime)}", "-Wl,--exclude-libs,ALL"]
        if dependencies.travelling:
            linking.append("-Wl,-rpath,$ORIGIN")
        for flag in build.recipe.link_flags:
            if flag.startswith("-l") and flag[2:] in dependencies.libraries:
                linking.append(self._tree.alias(dependencies.libraries[flag[2:]]))
            elif not flag.startswith("-L"):
                linking.append(flag)
        return [*linking, *SYSTEM_LIBRARIES]


def _without_name(flags: Flags) -> Flags:
    """Drop the op's name for a file that does not use it, so that ops which share the file compile it once."""
    return tuple(flag for flag in flags if not flag.startswith(f"-D{_NAME_WORD}="))
