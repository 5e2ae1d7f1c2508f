"""This script has a package's own `setup.py` make its wheel, with GPUs that are pretended and with no network."""

from __future__ import annotations

import importlib
import json
import os
import site
import sys
import types
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

_ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
_CODE = (".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hh", ".hpp", ".cuh", ".inc", ".inl")
_NVML = "libnvidia-ml.so"
# It knows the pretended GPU's arch. Any other question fails, as on a host with no driver.
_NVIDIA_SMI = """#!/bin/sh
case "$* " in *"--query-gpu=compute_cap "*) ;; *) exit 9 ;; esac
case "$*" in *noheader*) ;; *) echo compute_cap ;; esac
echo {}.{}
"""


def refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    """Answer as a server that has no such wheel. A `setup.py` that looks for one then compiles."""
    if event == "urllib.Request" and not arguments[0].startswith("file:"):
        raise HTTPError(arguments[0], 404, "dsprebuild lets no setup.py download", None, None)  # type: ignore[arg-type]
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("dsprebuild lets no setup.py download")


def pretend_to_torch(gpu: list[int], our_archs: str) -> None:
    import torch
    from torch.utils import cpp_extension

    vars(torch.cuda).update(
        is_available=lambda: bool(gpu),
        device_count=lambda: int(bool(gpu)),
        current_device=lambda: 0,
        get_device_capability=lambda device=None: tuple(gpu),
        get_device_properties=lambda device=None: types.SimpleNamespace(major=gpu[0], minor=gpu[1]),
    )
    stock = cpp_extension._get_cuda_arch_flags

    def arch_flags(flags: list[str] | None = None) -> list[str]:
        """torch adds only archs that the package or the user has listed. Code for 9.0a may do nothing as 9.0."""
        return [] if os.environ.get(_ARCH_LIST, "") in ("", "native", our_archs) else stock(flags)

    vars(cpp_extension).update(CUDA_HOME=os.environ.get("CUDA_HOME"), _get_cuda_arch_flags=arch_flags)


def pretend_to_other_tools(gpu: list[int], programs: Path) -> None:
    """Hide the host's GPUs from nvidia-smi and pynvml, whose library ignores CUDA_VISIBLE_DEVICES."""

    def refuse_nvml(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "ctypes.dlopen" and _NVML in str(arguments[0]):
            raise OSError("dsprebuild lets no setup.py see the build host's GPUs")

    sys.addaudithook(refuse_nvml)
    for name in (_NVML, f"{_NVML}.1"):
        (programs / name).touch()  # Other processes find this first, and cannot load it.
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [str(programs), os.environ.get("LD_LIBRARY_PATH")]))
    if gpu:
        (programs / "nvidia-smi").write_text(_NVIDIA_SMI.format(*gpu))
        (programs / "nvidia-smi").chmod(0o755)


class Code:
    """The package's C++ files. They are compiled after `setup.py` has ended, so they must stay as they were."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[Path, int] = {}

    def require_unchanged(self) -> None:
        now = {
            file: hash(file.read_bytes()) for file in self._folder.rglob("*") if file.suffix in _CODE and file.is_file()
        }
        for file, digest in self._digests.items():
            if now.get(file) != digest:
                sys.exit(f"error: it changes {file.relative_to(self._folder)} after it has begun to compile")
        self._digests = now


def watch_extensions(sources: Path, code: Code) -> None:
    """Tell the recorder the extensions' sources. A package may name more of them up to the last moment."""
    command = importlib.import_module("distutils.command.build_ext").build_ext  # It comes with setuptools.
    run_all, build_one = command.run, command.build_extension

    def note(extensions: list[Any]) -> None:
        with sources.open("a") as stream:
            stream.writelines(f"{os.path.realpath(file)}\n" for each in extensions for file in each.sources)

    def run(self: Any) -> None:
        note(self.extensions or [])
        run_all(self)

    def build_extension(self: Any, extension: Any) -> None:
        note([extension])
        code.require_unchanged()
        build_one(self, extension)

    command.run, command.build_extension = run, build_extension


def refuse_other_builds(setuptools: Any) -> None:
    """CMake and its kind would really compile, for hours, and we could not use the result."""
    setup = setuptools.setup

    def checked_setup(**options: Any) -> Any:
        for extension in options.get("ext_modules") or ():
            if not extension.sources:
                sys.exit(f"error: {extension.name} is built by another tool than setuptools, such as CMake")
        return setup(**options)

    setuptools.setup = checked_setup


def run(gpu: list[int], our_archs: str, tools: list[str], sources: str, root: str) -> None:
    del sys.path[0]  # This script's own folder
    sys.addaudithook(refuse_network)
    for folder in tools:
        site.addsitedir(folder)
    import setuptools.build_meta

    pretend_to_torch(gpu, our_archs)
    pretend_to_other_tools(gpu, Path(root, "bin"))
    watch_extensions(Path(sources), code := Code(Path(root, "source")))
    refuse_other_builds(setuptools)
    setuptools.build_meta.__legacy__.build_wheel(root)
    code.require_unchanged()


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
