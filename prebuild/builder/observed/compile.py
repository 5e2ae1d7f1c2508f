"""This module compiles a job's own code file by file, where it lies, with torch's flags and the job's variables."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...errors import BuildError
from ...messages import say
from ...model.recipe import Job, Observation
from ...model.toolchain import CUDA, is_cuda_header
from ...text import count
from ..audit import read_binary
from ..compile import compile_each, reported_by_compiler
from ..cuda.headers import CudaHeaders
from ..finishing import Linked
from ..plan import Build
from ..toolchain import Toolchain
from ..workshop import Workshop
from .tools import Tools
from .watching import Watcher, require_unchanged


class ObservedCompiler(NamedTuple):
    workshop: Workshop
    job: Job
    python_headers: Path

    def compile(self, build: Build) -> Linked:
        """Raise a BuildError if it does not compile, and Unservable if its inputs can't be told."""
        chooser, glibcxx = self.workshop.chooser, self.workshop.host.libraries.symbol_version("GLIBCXX")
        toolkit = chooser.toolkit() if f"{CUDA}/include" in build.recipe.cxx_flags else None
        return self._compile(build, Toolchain(chooser.jobs_compiler(toolkit, glibcxx), toolkit))

    def _compile(self, build: Build, toolchain: Toolchain, sought: frozenset[str] = frozenset()) -> Linked:
        scratch, log = self.workshop.folder.fresh_folder().absolute(), self.workshop.folder.log
        tools = Tools(toolchain, self.workshop.finder(toolchain, self.python_headers), build.recipe, sought, scratch)
        variables = tools.variables(self.job.variables, CudaHeaders(self.workshop.environment))
        watcher = Watcher(toolchain.compiler, scratch, self.job.folder, variables, log)
        objects = [scratch / f"{number}.o" for number in range(len(build.recipe.sources))]
        files = [
            (source.path, partial(watcher.run, tools.compile_command(source, build.archs, output)))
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
        watcher.run(tools.link_command(objects, binary := scratch / f"{build.op}.so"))
        watcher.require_seen(map(str, objects), linking := watcher.take_lookups())

        lookups, linkage = {**compiling, **linking}, read_binary(binary)
        found, run_paths = {path: bool(stamp) for path, stamp in lookups.items()}, linkage.search_paths + linkage.needed
        inputs = self.job.inputs_of(Observation(found, tools.folders(), binary.read_bytes(), run_paths))
        require_unchanged({path: stamp for path, stamp in lookups.items() if not path.startswith(f"{scratch}/")})
        shared = {path: Path(path) for path, stamp in linking.items() if stamp and ".so" in os.path.basename(path)}
        dependencies = tools.dependencies._replace(libraries={**tools.dependencies.libraries, **shared})
        identity = build.identity._replace(inputs=inputs)
        return Linked(build._replace(identity=identity), binary, dependencies, toolchain)


def _cuda_headers_missed(lookups: dict[str, int]) -> frozenset[str]:
    found = {os.path.basename(path) for path, stamp in lookups.items() if stamp}
    names = set(map(os.path.basename, lookups)) - found
    return frozenset(name for name in names if name.endswith(".h") and is_cuda_header(name))
