"""This package chooses compilers that suit the target's torch and the archs."""

from __future__ import annotations

import os
from functools import cached_property
from typing import NamedTuple

from ...accelerators import has_gpus
from ...accelerators.cuda.archs import why_cuda_cannot_build
from ...errors import BuildError
from ...machines import HOST, MACHINES
from ...messages import say
from ...model.request import BuildRequest
from ...node.environment import Environment
from ...versions import Version, dotted, parse_version
from ..cuda import nvidia
from ..tool_folders import Unavailable
from .conda import Conda
from .managed import (
    COMPILER_BYTES,
    FIRST_CONDA_NVCC,
    TOOLKIT_BYTES,
    compiler_name,
    managed_compiler,
    managed_toolkit,
    toolkit_in,
    toolkit_name,
)
from .tools import Compiler, Toolkit, has_headers, host_compilers, host_toolkits

# Each nvcc and its successors accept up to this gcc. 11.4 and 11.5 claim gcc 11, but cannot parse its headers.
_NEWEST_GCC: dict[Version, int] = {
    (11, 0): 9,
    (11, 1): 10,
    (11, 6): 11,
    (12, 0): 12,
    (12, 4): 13,
    (12, 8): 14,
    (13, 0): 15,
}

# Early updates of nvcc 11.6 cannot parse gcc 11's headers, and 12.0 to 12.3 trip over pybind11 with gcc 12.
_SAFE_GCC: dict[Version, int] = {(11, 6): 10, (12, 0): 11, (12, 1): 11, (12, 2): 11, (12, 3): 11}

# Each torch and its successors need at least this gcc to compile their headers.
_OLDEST_GCC: dict[Version, int] = {(1, 12): 7, (2, 2): 9, (2, 12): 11}

# The wheels of each torch and its successors need this glibc. Our ops need no more.
_GLIBC: dict[Version, str] = {(1, 12): "2.17", (2, 7): "2.28"}


class Toolchain(NamedTuple):
    compiler: Compiler
    toolkit: Toolkit | None

    def __str__(self) -> str:
        return ", ".join(str(tool) for tool in self if tool)


class ToolchainChooser:
    def __init__(self, environment: Environment, request: BuildRequest, conda: Conda) -> None:
        self._request = request
        self._conda = conda
        self._machine = environment.machine
        self._torch = parse_version(environment.torch_version)
        self._cuda = parse_version(environment.cuda)[:2]
        self._may_install = request.toolchain != "system"
        self._archives = nvidia.NvidiaArchives(conda.settings, environment) if self._cuda < FIRST_CONDA_NVCC else None

    @property
    def cuda_version(self) -> Version:
        """Return the version of the toolkit that will be used, without a download. Some recipes depend on it."""
        if self._host_toolkit:
            return self._host_toolkit.version
        return nvidia.CUDA if self._archives else self._cuda

    def forecast(self, *, with_toolkit: bool) -> str:
        """Name the tools that a build would use, or raise the error that it would raise. This downloads nothing."""
        nvcc = self.cuda_version if with_toolkit else ()
        toolkit = with_toolkit and (self._toolkit_at_hand() or f"nvcc {dotted(nvcc)} (managed)")
        compiler = self._preferred_host_compiler(nvcc) or f"g++ {managed_gcc(nvcc, self._machine)} (managed)"
        return ", ".join(str(tool) for tool in (compiler, toolkit) if tool)

    def downloads(self, *, with_toolkit: bool) -> dict[str, int]:
        """Return the tools that a build would first install, each with its rough size in bytes."""
        nvcc = self.cuda_version if with_toolkit else ()
        wanted = {}
        if not self._preferred_host_compiler(nvcc):
            wanted[compiler_name(*self._managed_choice(nvcc))] = COMPILER_BYTES
        if with_toolkit and not self._toolkit_at_hand():
            wanted.update(self._archives.downloads() if self._archives else {toolkit_name(self._cuda): TOOLKIT_BYTES})
        return {name: size for name, size in wanted.items() if not self._conda.has(name)}

    def toolkit(self) -> Toolkit:
        if at_hand := self._toolkit_at_hand():
            return at_hand
        return toolkit_in(self._archives.toolkit()) if self._archives else managed_toolkit(self._conda, self._cuda)

    def compiler(self, toolkit: Toolkit | None) -> Compiler:
        nvcc = toolkit.version if toolkit else ()
        if host := self._preferred_host_compiler(nvcc):
            return host
        try:
            return managed_compiler(self._conda, *self._managed_choice(nvcc))
        except Unavailable as error:
            if not (host := self._host_compiler(nvcc)):
                raise Unavailable(error.cause, fix=self._cross_compiler_advice or error.fix) from None
            say(f"Warning: using {host.path}, whose binaries may not load on older systems. {error}")
            return host

    def jobs_compiler(self, toolkit: Toolkit | None, glibcxx: Version) -> Compiler:
        """Return the host's compiler, which torch would use, unless it fails with nvcc or with the job's libstdc++."""
        nvcc = toolkit.version if toolkit else ()
        host = self._host_compiler(nvcc)
        if host and host.version[0] <= safe_gcc(nvcc) and host.glibcxx() <= glibcxx:
            return host
        return self.compiler(toolkit)

    def _managed_choice(self, nvcc: Version) -> tuple[int, str, str]:
        return managed_gcc(nvcc, self._machine), managed_glibc(self._torch), self._machine

    @property
    def _cross_compiler_advice(self) -> str:
        if self._machine == HOST:
            return ""
        triplet = MACHINES[self._machine].triplet
        return f"Install the cross compiler: on Debian and Ubuntu, it is the package g++-{triplet}."

    def _toolkit_at_hand(self) -> Toolkit | None:
        """Return the host's toolkit, or None if we are to install one."""
        if self._host_toolkit or self._may_install:
            return self._host_toolkit
        found = ", ".join(f"{toolkit.nvcc} {self._objection(toolkit)}" for toolkit in host_toolkits())
        looked = "CUDA_HOME has no bin/nvcc" if os.environ.get("CUDA_HOME") else "there is no nvcc"
        raise BuildError(
            f"torch was built with CUDA {dotted(self._cuda)}, so it needs an nvcc {self._cuda[0]}.x that knows "
            f"the archs, and {found or looked}.",
            fix="Set CUDA_HOME to such a toolkit, or use --toolchain auto.",
        )

    def _host_compiler(self, nvcc: Version) -> Compiler | None:
        """Return the host's first compiler that suits torch and, if one is given, that nvcc."""
        oldest, newest = oldest_gcc(self._torch), newest_gcc(nvcc) if nvcc else 99
        found = host_compilers(self._machine) if self._request.toolchain != "managed" else []
        suitable = [compiler for compiler in found if oldest <= compiler.version[0] <= newest]
        host = min(suitable, key=lambda compiler: compiler.version[0] > safe_gcc(nvcc), default=None)
        if host or self._request.toolchain != "system":
            return host
        wanted = f"g++ {oldest} to {newest} for nvcc {dotted(nvcc)}" if nvcc else f"g++ {oldest} or newer"
        here = ", ".join(f"{compiler.path} is {dotted(compiler.version)}" for compiler in found)
        looked = "CXX names no working g++" if os.environ.get("CXX") else "there is none"
        raise BuildError(
            f"This torch needs {wanted}, and {here or looked}.",
            fix=self._cross_compiler_advice or "Set CXX to one, or use --toolchain auto.",
        )

    def _preferred_host_compiler(self, nvcc: Version) -> Compiler | None:
        """Return the host's compiler, unless a managed one would be safer or more portable."""
        host = self._host_compiler(nvcc)
        if not host or self._request.toolchain == "system":
            return host
        return host if host.version[0] <= safe_gcc(nvcc) and host.gives_portable_binaries() else None

    @cached_property
    def _host_toolkit(self) -> Toolkit | None:
        # Many clusters mirror conda-forge and can't reach NVIDIA's archives, so any nvcc 11 here comes before those.
        prefers_managed = self._may_install and not self._archives
        if not has_gpus(self._request.accelerator) or (self._request.toolchain == "managed" and prefers_managed):
            return None
        # A whole toolkit that we install is better than an nvcc whose headers must be gathered.
        found = [toolkit for toolkit in host_toolkits() if toolkit.has_runtime or not prefers_managed]
        suitable = [toolkit for toolkit in found if not self._objection(toolkit)]
        return min(suitable, key=lambda toolkit: (not toolkit.has_runtime, toolkit.version != self._cuda), default=None)

    def _objection(self, toolkit: Toolkit) -> str:
        """Return why this nvcc will not do, as the rest of a sentence about it, or nothing if it will do."""
        version = f"is {dotted(toolkit.version)}"
        if toolkit.version[0] != self._cuda[0]:
            return version
        for arch in self._request.archs:
            if why_cuda_cannot_build(toolkit.version, arch):
                return f"{version} but cannot build arch {arch}"
        return "" if has_headers(toolkit.headers) else f"{version} but has no headers in {toolkit.headers}"


def newest_gcc(nvcc: Version) -> int:
    return _NEWEST_GCC[max((first for first in _NEWEST_GCC if first <= nvcc), default=min(_NEWEST_GCC))]


def oldest_gcc(torch: Version) -> int:
    return _OLDEST_GCC[max(first for first in _OLDEST_GCC if first <= torch)]


def safe_gcc(nvcc: Version) -> int:
    """Return the newest gcc that is not known to fail with this nvcc. That nvcc may accept a newer one."""
    return _SAFE_GCC.get(nvcc, newest_gcc(nvcc)) if nvcc else 99


def managed_gcc(nvcc: Version, machine: str = HOST) -> int:
    return min(safe_gcc(nvcc), MACHINES[machine].newest_managed_gcc)


def managed_glibc(torch: Version) -> str:
    return _GLIBC[max(first for first in _GLIBC if first <= torch)]
