"""Choosing compilers that suit the target's torch and the archs."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from ...errors import BuildError
from ...model.gpu import why_cuda_cannot_build
from ...model.words import Version, dotted, parse_version
from ..order import Order
from . import rules
from .conda import Conda, Unavailable
from .managed import FIRST_NVCC, managed_compiler, managed_toolkit
from .tools import Compiler, Toolkit, host_compilers, host_toolkits


class Toolchain(NamedTuple):
    compiler: Compiler
    toolkit: Toolkit | None

    def __str__(self) -> str:
        return ", ".join(str(tool) for tool in self if tool)


class ToolchainChooser:
    def __init__(self, order: Order, conda: Conda, note: Callable[[str], None]) -> None:
        self._order = order
        self._conda = conda
        self._note = note
        self._torch = parse_version(order.installation.environment.torch)
        self._cuda = parse_version(order.installation.environment.cuda)[:2]

    @property
    def cuda_version(self) -> Version:
        """Of the toolkit that will be used. Some recipes depend on it, and this downloads nothing."""
        return self._host_toolkit.version if self._host_toolkit else self._cuda

    @property
    def needs_host_toolkit(self) -> bool:
        """Whether there is none to download for this torch, and the host has none that suits."""
        return self._cuda < FIRST_NVCC and not self._host_toolkit

    def toolkit(self) -> Toolkit:
        if self._host_toolkit:
            return self._host_toolkit
        if self._order.toolchain != "system" and not self.needs_host_toolkit:
            return managed_toolkit(self._conda, self._cuda)
        found = ", ".join(f"{toolkit.nvcc} is {dotted(toolkit.version)}" for toolkit in host_toolkits())
        looked = "CUDA_HOME has no bin/nvcc" if os.environ.get("CUDA_HOME") else "there is no nvcc"
        other = " (conda-forge has no nvcc 11)" if self.needs_host_toolkit else ", or use --toolchain auto"
        raise BuildError(
            f"torch was built with CUDA {dotted(self._cuda)}, so it needs an nvcc {self._cuda[0]}.x that knows "
            f"the archs, and {found or looked}. Set CUDA_HOME to such a toolkit{other}."
        )

    def compiler(self, toolkit: Toolkit | None) -> Compiler:
        oldest = rules.oldest_gcc(self._torch)
        newest = rules.newest_gcc(toolkit.version) if toolkit else 99
        mode = self._order.toolchain
        found = host_compilers() if mode != "managed" else []
        host = next((compiler for compiler in found if oldest <= compiler.version[0] <= newest), None)
        if host and (mode == "system" or host.gives_portable_binaries()):
            return host
        if mode == "system":
            wanted = f"g++ {oldest} to {newest} for {toolkit}" if toolkit else f"g++ {oldest} or newer"
            here = ", ".join(f"{compiler.path} is {dotted(compiler.version)}" for compiler in found)
            looked = "CXX names no working g++" if os.environ.get("CXX") else "there is none"
            raise BuildError(
                f"This torch needs {wanted}, and {here or looked}. Set CXX to one, or use --toolchain auto."
            )
        major = rules.managed_gcc(toolkit.version if toolkit else ())
        try:
            return managed_compiler(self._conda, major, rules.managed_glibc(self._torch))
        except Unavailable as error:
            if not host:
                raise
            self._note(f"Warning: using {host.path}, whose binaries may not load on older systems. {error}")
            return host

    @cached_property
    def _host_toolkit(self) -> Toolkit | None:
        if self._order.accelerator != "cuda" or (self._order.toolchain == "managed" and self._cuda >= FIRST_NVCC):
            return None
        suitable = [
            toolkit
            for toolkit in host_toolkits()
            if toolkit.version[0] == self._cuda[0]
            and (toolkit.headers / "cuda_runtime.h").is_file()
            and not any(why_cuda_cannot_build(toolkit.version, arch) for arch in self._order.archs)
        ]
        return min(suitable, key=lambda toolkit: toolkit.version != self._cuda, default=None)
