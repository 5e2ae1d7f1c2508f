"""One ninja graph for all that is missing.

An object's name is a digest of all that goes into it, and it appears by rename. So an object that exists is
right: it gets no edge, whichever op or earlier run made it.
"""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ninja import ninja_syntax

from ..model.cpu import level_name
from ..model.document import fingerprint
from . import flags
from .flags import Flags
from .plan import Part
from .sources import TORCH_HEADER, Source, mentions
from .supplies import Provisions
from .toolchain import Toolchain
from .workshop import OBJECTS, SCRATCH, Workshop

NINJA_FILE = f"{SCRATCH}/build.ninja"
SECOND_TRY = "Trying again with all of the torch headers."

# Precompiling torch's header costs about 1.3 files and halves each, so it pays from three files.
_FILES_PER_HEADER = 3

# gcc collects its garbage from 128 MB on. Waiting until 1.5 GB saves a fifth of the time, and changes no output.
_LAZY_COLLECTOR = ("--param=ggc-min-heapsize=1200000", "--param=ggc-min-expand=30")


class Edge(NamedTuple):
    output: str
    command: Flags  # less `-o OUTPUT`
    label: str
    inputs: tuple[str, ...] = ()
    header_flags: Flags = ()  # those of the precompiled header that it could use
    shortcut: Flags = ()  # flags that only save time; if the command fails with them, it runs without

    @property
    def script(self) -> str:
        draft = f"{self.output}.part"
        first, second = (shlex.join([*self.command, *more, "-o", draft]) for more in (self.shortcut, ()))
        tries = f"{first} || {{ echo {SECOND_TRY}; {second}; }}" if self.shortcut else first
        return f"{tries} && {shlex.join(['mv', draft, self.output])}"


class Graph:
    def __init__(self, workshop: Workshop, toolchain: Toolchain, python_headers: Path) -> None:
        self._workshop = workshop
        self._toolchain = toolchain
        self._common_includes = workshop.link_roots(toolchain, python_headers)
        self._compiler = str(toolchain.compiler.path)
        self._no_frontend = (f"-I{workshop.include_folder(flags.FRONTEND_STAND_INS)}",)
        self._edges: dict[str, Edge] = {}

    def add(self, part: Part, provisions: Provisions) -> str:
        """Returns the binary's path in the workshop."""
        includes = [*map(self._workshop.alias, provisions.include_folders), *self._common_includes]
        extra = tuple(word for folder in includes for word in ("-isystem", folder))
        objects = tuple(self._compile(part, source, extra) for source in part.recipe.sources)
        folder = f"{SCRATCH}/{fingerprint([objects, part.op])}"
        self._workshop.scratch(Path(folder).name)
        binary = f"{folder}/{part.op}.so"
        command = (self._compiler, *objects, *self._link_flags(part, provisions))
        self._edges[binary] = Edge(binary, command, f"link {part}", objects)
        return binary

    def needed_by(self, output: str) -> list[str]:
        """An output, and every edge that it waits for."""
        edge = self._edges.get(output)
        return [name for source in edge.inputs for name in self.needed_by(source)] + [output] if edge else []

    def label(self, output: str) -> str:
        return self._edges[output].label

    def command(self, output: str) -> str:
        return self._edges[output].script

    def write(self) -> None:
        self._precompile_headers()
        with (self._workshop.root / NINJA_FILE).open("w", errors="surrogateescape") as file:
            ninja = ninja_syntax.Writer(file, width=10**6)  # type: ignore[arg-type]
            ninja.variable("builddir", SCRATCH)
            ninja.rule("make", "$run", description="$out")
            # nvcc's edges are the longest, so they start first.
            for edge in sorted(self._edges.values(), key=lambda edge: not edge.output.endswith(".cu.o")):
                variables = {"run": ninja_syntax.escape(edge.script)}
                ninja.build([edge.output], "make", list(edge.inputs), variables=variables)

    def _compile(self, part: Part, source: Source, extra: Flags) -> str:
        recipe, toolchain = part.recipe, self._toolchain
        own = (*recipe.nvcc_flags, *flags.gencode(part.archs)) if source.is_cuda else recipe.cxx_flags
        if not mentions(self._workshop.root / "deepspeed", source.files, flags.NAME_WORD):
            own = flags.without_name(own)
        if toolchain.compiler.version < (11,):
            own = flags.for_old_gcc(own)
        tools = str(toolchain if recipe.uses_cuda else toolchain.compiler)
        contents = [part.identity.inputs[file] for file in source.files]
        digest = fingerprint([tools, own, flags.FRONTEND_STAND_INS, source.path, contents, part.generation])
        output = f"{OBJECTS}/{digest}-{Path(source.path).name}.o"
        if (self._workshop.root / output).exists():
            (self._workshop.root / output).touch()  # in use, so not to be swept
            return output
        program: Flags = (self._compiler, *_LAZY_COLLECTOR)
        header_flags: Flags = ()
        hardware = part.hardware if source.is_cuda else recipe.cpu_level and level_name(recipe.cpu_level)
        label = f"compile {Path(source.path).name}" + (f" ({hardware})" if hardware else "")
        if source.is_cuda and toolchain.toolkit:
            program = (str(toolchain.toolkit.nvcc), "-ccbin", self._compiler, "-Xcompiler", ",".join(_LAZY_COLLECTOR))
        elif source.starts_with_torch:
            header_flags = tuple(flag for flag in flags.without_name(own) if not flag.startswith(("-I", "-W")))
            header_flags += tuple(word for folder in self._common_includes for word in ("-isystem", folder))
        command = (*program, *own, *extra, "-c", f"deepspeed/{source.path}")
        shortcut = self._no_frontend if source.includes_torch else ()
        self._edges[output] = Edge(output, command, label, header_flags=header_flags, shortcut=shortcut)
        return output

    def _precompile_headers(self) -> None:
        users = Counter(edge.header_flags for edge in self._edges.values() if edge.header_flags)
        for edge in list(self._edges.values()):
            if users[edge.header_flags] >= _FILES_PER_HEADER:
                header = f"{SCRATCH}/{fingerprint(edge.header_flags)}.h"
                (self._workshop.root / header).write_text(f"#include <{TORCH_HEADER}>\n")
                command = (self._compiler, *_LAZY_COLLECTOR, *edge.header_flags, "-x", "c++-header", header)
                output = f"{header}.gch"
                self._edges[output] = Edge(output, command, f"precompile {TORCH_HEADER}", shortcut=self._no_frontend)
                shortcut = (*edge.shortcut, "-include", header, "-Winvalid-pch")
                self._edges[edge.output] = edge._replace(shortcut=shortcut, inputs=(output,))

    def _link_flags(self, part: Part, provisions: Provisions) -> Sequence[str]:
        compiler = self._toolchain.compiler
        # conda's g++ has a specs file that writes its own folder into every binary. The built-in ones don't.
        specs = self._workshop.scratch() / "specs"
        if not specs.exists():
            specs.write_text(compiler.ask("-dumpspecs"))
        linking = [
            f"-specs={SCRATCH}/specs",
            "-s",
            "-Wl,--as-needed,--gc-sections,--build-id=sha1",
            "-Ltorch/lib",
        ]
        if compiler.runtime:
            linking += [f"-L{self._workshop.alias(compiler.runtime)}", "-Wl,--exclude-libs,ALL"]
        if provisions.travelling:
            linking.append("-Wl,-rpath,$ORIGIN")
        for flag in part.recipe.link_flags:
            if flag.startswith("-l") and flag[2:] in provisions.libraries:
                linking.append(self._workshop.alias(provisions.libraries[flag[2:]]))
            elif not flag.startswith("-L"):
                linking.append(flag)
        # Before glibc 2.34 these are libraries of their own, and an unversioned call gets their oldest code.
        return [*linking, "-lpthread", "-lrt", "-ldl"]
