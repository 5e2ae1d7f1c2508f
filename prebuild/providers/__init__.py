"""Ops come from providers. Each provider is a folder, and only this package may import it."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..errors import UsageError
from ..model.ops import ALL, OpChoice, parse_ops
from ..node.installation import Installation
from ..node.provider import Provider
from .deepspeed import DeepSpeed, releases

_PROVIDER: type[Provider] = DeepSpeed


def find_installation(python: str | None = None) -> Installation:
    """Return the environment of a Python or of its folder, or else the one that we run in."""
    return Installation.probe(python, _PROVIDER) if python else Installation.current(_PROVIDER)


def installation_at(prefix: Path) -> Installation:
    """Return the environment in a folder without running any of its code, as root must."""
    return Installation.at(prefix, _PROVIDER)


def why_release_unsupported(release: str) -> UsageError | None:
    """Return the error with which this version of DeepSpeed is refused, or None. An empty version is accepted."""
    return releases.why_unsupported(release)


def install_command(installer: str, release: str) -> str:
    """Return the command that installs DeepSpeed where there is no CUDA toolkit. An empty version means the newest."""
    # Its setup.py looks for nvcc once it sees a GPU. Early releases have no cpu accelerator that works by itself.
    no_gpu = "CUDA_VISIBLE_DEVICES=" if releases.always_picks_cuda(release) else "DS_ACCELERATOR=cpu"
    return f"{no_gpu} DS_BUILD_OPS=0 {installer} install deepspeed{release and f'=={release}'}"


def active_environment() -> str | None:
    """Return the folder of the activated virtual or conda environment, if it has torch and the provider's package."""
    for folder in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        with suppress(UsageError):
            find_installation(folder)
            return folder
    return None


def choose_ops(
    installation: Installation, accelerator: str, text: str | None, implied: Collection[str] | None = None
) -> OpChoice:
    """Return what `--ops` means here, with the ops that configurations imply. With neither, the default set."""
    provider = installation.provider
    if text is None and implied is None:
        return OpChoice(tuple(provider.default_ops(accelerator)))
    available = provider.available_ops(accelerator)
    owner = f"{provider.title} {provider.version} on the {accelerator} accelerator"
    names = [] if text is None else parse_ops(text, available, owner)
    if implied is not None:
        names += sorted({*implied, *provider.unasked_ops(accelerator)}.intersection(available).difference(names))
    return OpChoice(tuple(available if ALL in names else names), frozenset(names) - {ALL}, ALL in names)
