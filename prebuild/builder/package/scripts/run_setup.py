"""This script has a package's own `setup.py` make its wheel, with GPUs that are pretended and with no network."""

from __future__ import annotations

import json
import os
import re
import site
import sys
import types
from typing import Any
from urllib.error import HTTPError

_FOR_A_CPU = re.compile(r"(?<!\S)-m(?!64\b|sse2?\b(?!\.)|no-|tune=)\S+")


def refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    """Answer as a server that has no such wheel. A `setup.py` that looks for one then compiles."""
    if event == "urllib.Request" and not arguments[0].startswith("file:"):
        raise HTTPError(arguments[0], 404, "dsprebuild lets no setup.py download", None, None)  # type: ignore[arg-type]
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("dsprebuild lets no setup.py download")


def pretend(gpu: list[int]) -> None:
    import torch
    from torch.utils import cpp_extension

    vars(torch.cuda).update(
        is_available=lambda: bool(gpu),
        device_count=lambda: int(bool(gpu)),
        current_device=lambda: 0,
        get_device_capability=lambda device=None: tuple(gpu),
        get_device_properties=lambda device=None: types.SimpleNamespace(major=gpu[0], minor=gpu[1]),
    )
    # torch adds no archs, so those in the commands are the package's own.
    vars(cpp_extension).update(CUDA_HOME=os.environ.get("CUDA_HOME"), _get_cuda_arch_flags=lambda flags=None: [])


def record_extensions(switch: str) -> None:
    from setuptools.command.build_ext import build_ext

    command: Any = build_ext
    build = command.build_extensions

    def build_extensions(self: build_ext) -> None:
        os.environ[switch] = "1"
        build(self)
        del os.environ[switch]

    command.build_extensions = build_extensions


def refuse_other_builds(setuptools: Any) -> None:
    """CMake and its kind would really compile, for hours, and we could not use the result."""
    setup = setuptools.setup

    def checked_setup(**options: Any) -> Any:
        for extension in options.get("ext_modules") or ():
            if not extension.sources:
                sys.exit(f"error: {extension.name} is built by another tool than setuptools, such as CMake")
        # `build_clib` really compiles too, so neither we nor a node would know of the CPU that its code needs.
        for name, library in options.get("libraries") or ():
            flags = " ".join([os.environ.get("CFLAGS", ""), *(library.get("cflags") or ())])
            if flag := _FOR_A_CPU.search(flags):
                sys.exit(f"error: its library {name} has {flag[0]}, so it might not run on another CPU")
        return setup(**options)

    setuptools.setup = checked_setup


def run(gpu: list[int], tools: list[str], switch: str, destination: str) -> None:
    del sys.path[0]  # This script's own folder
    sys.addaudithook(refuse_network)
    for folder in tools:
        site.addsitedir(folder)
    import setuptools.build_meta

    pretend(gpu)
    record_extensions(switch)
    refuse_other_builds(setuptools)
    setuptools.build_meta.__legacy__.build_wheel(destination)


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
