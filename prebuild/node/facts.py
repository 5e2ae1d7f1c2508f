"""The answers to selection's questions, each found out only when it is asked."""

from __future__ import annotations

import os
from collections.abc import Collection
from importlib import import_module
from typing import TYPE_CHECKING

from ..accelerators import accelerator_with, has_gpus
from ..accelerators.arch import Arch
from ..backports import cache
from ..lazy import NamedTuple, cached_property
from ..machines import HOST, MACHINES
from ..model.cpu import level_of
from ..model.manifest import Artifact, Stack, describe_hardware
from ..model.support import PORTABLE_SYMBOLS
from ..versions import Version
from .environment import Environment
from .hashing import file_digest
from .libraries import Libraries

if TYPE_CHECKING:
    from ..accelerators.cuda.devices import Device


class Description(NamedTuple):
    """This describes another node. What it leaves out is taken from the node that we run on."""

    gpus: tuple[Arch, ...] | None = None
    cpu_level: int | None = None
    driver: Version | None = None
    glibc: Version | None = None
    needs_portable: bool = False  # Its system may be as old as manylinux_2_28 allows.


class Node:
    def __init__(
        self,
        environment: Environment,
        trusted_keys: Collection[bytes] = (),
        described: Description | None = None,
        libraries: Libraries | None = None,
    ) -> None:
        self.environment = environment
        self.libraries = libraries or Libraries(environment)
        self._trusted_keys = trusted_keys
        self._described = described or Description()
        self._digest = cache(file_digest)

    def for_hardware(self, gpus: tuple[Arch, ...], cpu_level: int | None) -> Node:
        """Return a node like this one, with other hardware."""
        described = self._described._replace(gpus=gpus, cpu_level=cpu_level)
        return Node(self.environment, self._trusted_keys, described, self.libraries)

    def stack(self, provider: str) -> Stack:
        return self.environment.stack(provider)

    @cached_property
    def cpu_level(self) -> int:
        """For another type of machine, this is the level that all of its CPUs have."""
        machine = self.environment.machine
        return self._described.cpu_level or (cpu_level() if machine == HOST else MACHINES[machine].levels[0].number)

    @property
    def gpus(self) -> tuple[Arch, ...]:
        if self._described.gpus is not None:
            return tuple(sorted({arch.gpu for arch in self._described.gpus}))
        from ..accelerators.cuda.devices import usable_archs

        return usable_archs(self._devices[0])

    @property
    def driver(self) -> Version | None:
        return self._devices[1] if self._described.gpus is None else self._described.driver

    @cached_property
    def _devices(self) -> tuple[list[Device], Version | None]:
        from ..accelerators.cuda.devices import ask_driver

        return ask_driver() if self.environment.machine == HOST else ([], None)

    def digest(self, provider: str, path: str) -> str | None:
        return self._digest(f"{self.environment.roots.get(provider, os.devnull)}/{path}") or None

    def symbol_version(self, family: str) -> Version:
        if family == "GLIBC" and self._described.glibc:
            return self._described.glibc
        here = self.libraries.symbol_version(family)
        return min(here, PORTABLE_SYMBOLS.get(family, ())) if self._described.needs_portable else here

    def has_library(self, soname: str) -> bool:
        return self.libraries.find(soname) is not None

    def torchs_soname(self, soname: str) -> str:
        return self.libraries.torchs_soname(soname)

    def distrust(self, artifact: Artifact) -> str | None:
        if not self._trusted_keys:
            return None
        from ..model.trust import distrust

        return distrust(artifact, self._trusted_keys)

    @property
    def likely_accelerator(self) -> str:
        """A job here uses this one by default. What to build for is `Environment.default_accelerator`."""
        return accelerator_with(self.environment.cuda and self.gpus)

    def hardware(self, accelerator: str) -> str:
        return describe_hardware(self.gpus if has_gpus(accelerator) else (), self.cpu_level)


def cpu_level() -> int:
    features, vector_bits = import_module(f"dsprebuild.machines.{HOST}").detect()
    return level_of(features, HOST, vector_bits)
