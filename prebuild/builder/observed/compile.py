"""This module compiles a job's own code file by file, where it lies, with torch's flags and the job's variables."""

from __future__ import annotations

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from ...errors import BuildError
from ...messages import say
from ...model.recipe import Job, Observation
from ...model.toolchain import CUDA, is_cuda_header
from ...node.environment import Environment
from ...node.libraries import Libraries
from ...text import count
from ..audit import read_binary
from ..build_folder import BuildFolder
from ..compile import reported_by_compiler, showing_progress
from ..cuda.headers import CudaHeaders
from ..dependencies import Dependencies, DependencyFinder
from ..plan import Build
from ..toolchain import Toolchain, ToolchainChooser
from ..toolchain.conda import Conda
from .tools import Tools
from .watching import Watcher, require_unchanged


class Compiled(NamedTuple):
    build: Build  # with the inputs that were observed
    dependencies: Dependencies
    binary: Path
    toolchain: Toolchain


class ObservedCompiler(NamedTuple):
    job: Job
    environment: Environment
    chooser: ToolchainChooser
    python_headers: Path
    conda: Conda | None
    build_folder: BuildFolder
    jobs: int

    def compile(self, build: Build) -> Compiled:
        """Raise a BuildError if it does not compile, and Unservable if its inputs can't be told."""
        toolkit = self.chooser.toolkit() if f"{CUDA}/include" in build.recipe.cxx_flags else None
        compiler = self.chooser.jobs_compiler(toolkit, Libraries(self.environment).symbol_version("GLIBCXX"))
        return self._compile(build, Toolchain(compiler, toolkit))

    def _compile(self, build: Build, toolchain: Toolchain, sought: frozenset[str] = frozenset()) -> Compiled:
        scratch, log = self.build_folder.fresh_folder().absolute(), self.build_folder.log
        finder = DependencyFinder(self.environment, toolchain, self.python_headers, self.conda)
        tools = Tools(toolchain, finder, build.recipe, sought, scratch)
        variables = tools.variables(self.job.variables, CudaHeaders(self.environment))
        watcher = Watcher(toolchain.compiler, scratch, self.job.folder, variables, log)
        objects = [scratch / f"{number}.o" for number in range(len(build.recipe.sources))]
        say(f"Compiling with {toolchain}, {count(self.jobs, 'job')}. Log: {log}")
        try:
            self._compile_files(build, tools, watcher, objects)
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
        return Compiled(build._replace(identity=identity), dependencies, binary, toolchain)

    def _compile_files(self, build: Build, tools: Tools, watcher: Watcher, objects: Collection[Path]) -> None:
        with ThreadPoolExecutor(self.jobs) as pool, showing_progress() as step:
            running = {
                pool.submit(watcher.run, tools.compile_command(source, build.archs, output)): source
                for source, output in zip(build.recipe.sources, objects)
            }
            try:
                for number, finished in enumerate(as_completed(running), 1):
                    finished.result()
                    step(number, len(running), f"compile {os.path.basename(running[finished].path)}")
            finally:
                for each in running:
                    each.cancel()


def _cuda_headers_missed(lookups: dict[str, int]) -> frozenset[str]:
    found = {os.path.basename(path) for path, stamp in lookups.items() if stamp}
    names = set(map(os.path.basename, lookups)) - found
    return frozenset(name for name in names if name.endswith(".h") and is_cuda_header(name))
