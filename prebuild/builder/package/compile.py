"""This module runs a package's steps with our toolchain, file by file, and keeps each object as soon as it is made."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...accelerators.arch import format_archs
from ...backports import cache
from ...errors import BuildError
from ...files import draft_beside, replacing
from ...messages import say
from ...model.document import fingerprint
from ...node.environment import Environment
from ...node.hashing import content_of
from ...providers.package.steps import Step
from ..build_folder import BuildFolder, mark_used
from ..compile import KILLED, compile_each, reported_by_compiler, run_compiler, variables_for
from ..cuda.nvcc import gencode
from ..toolchain import Toolchain
from ..toolchain.runtime import ARCHIVE
from ..toolchain.tools import SYSTEM_LIBRARIES
from .capture import ROOT, foreign_code
from .scripts.recorder import has_unmarked_object

_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_TRACE = ("-Xlinker", "--trace") * 2  # The first names the files that are linked, and the second an archive's members.


class Objects:
    """The kept objects. One is reused if its step is the same, and so is each file that its compiler read."""

    def __init__(self, runner: StepRunner) -> None:
        self._folder, self._root = runner.build_folder.objects, str(runner.root)
        variables = runner.toolchain.compiler.variables  # The system's compiler sees those of the user's shell.
        searched = [f"{name}={variables[name]}" for name in _SEARCH_PATHS if variables.get(name)]
        self._context = [runner.context, str(runner.toolchain), *searched]
        self._digest = cache(lambda file: content_of(Path(file.replace(ROOT, self._root))).sha256)

    def find(self, step: Step) -> Path | None:
        with suppress(OSError, ValueError):
            found = self._object(step, json.loads(self._listing(step).read_bytes()))
            if found.is_file():
                mark_used(self._listing(step))
                mark_used(found)
                return found
        return None

    def keep(self, step: Step, made: Path, read: Sequence[str]) -> None:
        files = sorted({os.path.join(step.folder, file).replace(self._root, ROOT) for file in read})
        contents = {self._object(step, files): made.read_bytes(), self._listing(step): json.dumps(files).encode()}
        for file, data in contents.items():
            with replacing(file, draft_beside(file), 0o644) as stream:
                stream.write(data)

    def _key(self, step: Step) -> str:
        return fingerprint(
            [self._context, step.tool, step.words, step.folder, step.variables, format_archs(step.archs)]
        )

    def _listing(self, step: Step) -> Path:
        return self._folder / f"{self._key(step)}.json"

    def _object(self, step: Step, files: Sequence[str]) -> Path:
        digest = fingerprint([self._key(step), list(map(self._digest, files))])
        return self._folder / f"{digest}-{os.path.basename(step.source)[-100:]}.o"


class StepRunner(NamedTuple):
    """It runs a package's steps. An array task gets a copy, so it holds no settings or variables."""

    environment: Environment
    toolchain: Toolchain
    build_folder: BuildFolder
    root: Path
    context: object  # whatever decides an object, apart from its step, its compiler and the files that were read
    include_folders: Sequence[Path] = ()  # with the headers that a host with no toolkit lacks
    libraries: Mapping[str, Path] = {}  # CUDA's, by the name after -l

    def missing(self, steps: Sequence[Step]) -> list[Step]:
        """Return the steps that have no kept object. nvcc's take longest, so they come first."""
        objects = Objects(self)
        return sorted((step for step in steps if not objects.find(step)), key=lambda step: step.tool != "nvcc")

    def compile(self, steps: Sequence[Step], jobs: int) -> None:
        """Compile these files. The first failure ends that, once the running compilers have finished."""
        objects = Objects(self)
        try:
            compile_each([(step.source, partial(self._compile, step, objects)) for step in steps], jobs)
        except BuildError as error:
            if KILLED not in error.cause or jobs == 1:
                raise
            say("A compiler was killed, most likely for want of memory. Going on with fewer at a time.")
            self.compile(self.missing(steps), jobs // 2)

    def link(self, step: Step, objects: Objects) -> Path:
        """Return the output of a step whose files have been compiled."""
        if step.source:
            if not (found := objects.find(step)):
                raise BuildError(f"a file that {os.path.basename(step.source)} includes has changed during the build.")
            return found
        (compiler, toolkit), output = self.toolchain, self.build_folder.fresh_folder() / "linked.o"
        inputs = {word: str(self.link(word, objects)) for word in step.words if isinstance(word, Step)}
        words = [inputs[word] if isinstance(word, Step) else word for word in step.words]
        if step.tool != "nvcc":
            compiler.write_specs(specs := output.with_name("specs"))
            runtime = [f"-L{compiler.runtime}", f"-Wl,--exclude-libs,{ARCHIVE}"] if compiler.runtime else []
            folders = [f"-L{each}" for each in toolkit.own_library_folders] if toolkit else []
            words = [str(self.libraries.get(word[2:], word)) if word.startswith("-l") else word for word in words]
            words = [f"-specs={specs}", *runtime, *words, *folders, *SYSTEM_LIBRARIES]
        printed = self._run(step, [*words, *_TRACE, "-o", str(output)])
        self._require_recorded(_traced(printed, step.folder.replace(ROOT, str(self.root))) - {*inputs.values()})
        return output

    def _require_recorded(self, linked: Iterable[str]) -> None:
        """Refuse code that has not come through the recorder. It may be for the build host's CPU alone."""
        compiler, toolkit = self.toolchain
        variables = {name: value for name, value in compiler.variables.items() if name != "LIBRARY_PATH"}
        places = [*compiler.library_folders(variables), self.environment.torch.parent]
        places += [compiler.runtime] if compiler.runtime else []
        places += toolkit.library_folders if toolkit else ()
        known = {place.resolve() for place in places}.difference(self.root.parents)
        for file in map(Path, sorted(linked)):
            named = [file.parent, *Path(os.path.normpath(file)).parents]
            folders = [*map(Path.resolve, named), *file.resolve().parents]  # Any of these may be a tree of links.
            if known.isdisjoint(folders) and has_unmarked_object(file.read_bytes()):
                raise foreign_code(f"it links {file.name}")

    def _compile(self, step: Step, objects: Objects) -> None:
        output = self.build_folder.fresh_folder() / "compiled.o"
        includes = [word for folder in self.include_folders for word in ("-isystem", str(folder))]
        folder, assembled = step.folder.replace(ROOT, str(self.root)), output.resolve().with_suffix(".as.d")
        assembled.touch()
        # The path is relative because nvcc would split it at a space or a comma.
        report = ["-Xassembler", f"--MD={os.path.relpath(assembled, folder)}"]
        report = ["-Xcompiler", ",".join(report)] if step.tool == "nvcc" else report
        self._run(step, [*step.flags, *includes, *report, "-MD", "-MF", f"{output}.d", "-o", str(output)])
        # The preprocessor knows neither of `.incbin` nor of a file that a flag names, as `-Xcompiler=@flags` does.
        named = [part.replace(ROOT, str(self.root)) for flag in step.flags for part in re.split("[@=,]", flag)]
        others = [file for file in (*reported_by_compiler(assembled), *named) if os.path.isfile(Path(folder, file))]
        objects.keep(step, output, [*reported_by_compiler(Path(f"{output}.d")), *others])
        output.unlink()

    def _run(self, step: Step, words: Sequence[str]) -> list[str]:
        (compiler, toolkit), root = self.toolchain, str(self.root)
        program = [str(compiler.c_compiler if step.tool == "gcc" else compiler.path)]
        if toolkit and step.tool == "nvcc":
            program = [str(toolkit.nvcc), "-ccbin", str(compiler.path), *gencode(step.archs)]
        command = compiler.spelled([*program, *(word.replace(ROOT, root) for word in words)])
        variables = variables_for(compiler, self.environment)
        variables.update({name: value.replace(ROOT, root) for name, value in step.variables}, TMPDIR=root)
        try:
            return run_compiler(command, step.folder.replace(ROOT, root), variables, self.build_folder.log)
        except BuildError as error:
            raise BuildError(error.cause.replace(f"{root}/source/", "")) from None


def _traced(printed: Iterable[str], folder: str) -> set[str]:
    """Return the files that a linker has named. Each linker has its own way to bracket an archive's member."""
    paths = {os.path.join(folder, name) for line in printed for name in (line, *re.split("[()]", line))}
    return set(filter(os.path.isfile, paths))
