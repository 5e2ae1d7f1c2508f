"""Ops come from providers. Each provider is a folder, and only this package may import it.

Every process that imports a patched module imports this one, so each function imports what it needs.
"""

from __future__ import annotations

import os
from contextlib import suppress
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from pathlib import Path

    from ..errors import UsageError
    from ..model.ops import OpChoice
    from ..node.environment import Environment
    from .base import Provider

# Each provider's folder, and its class in that folder's `provider.py`. The first that an environment has is its main
# one, and every torch has the last.
_PROVIDERS = {"deepspeed": "DeepSpeed", "triton": "Triton", "extension": "Extensions"}
PRIMARY = next(iter(_PROVIDERS))
ANY = "any"


def find_environment(python: str | None = None, provider: str | None = None) -> Environment:
    """Return the environment of a Python or of its folder, or else the one that we run in.

    It must have DeepSpeed, unless `provider` is ANY. A provider's name asks for that one alone.
    """
    from ..node.environment import Environment

    if python:
        return _usable(Environment.probe(python, _kinds(provider), needs_first=provider != ANY))
    return _usable(Environment.current(_kinds(provider), needs_first=provider != ANY))


def environment_at(prefix: Path, provider: str | None = None) -> Environment:
    """Return the environment in a folder without running any of its code, as root must."""
    from ..node.environment import Environment

    return _usable(Environment.at(prefix, _kinds(provider), needs_first=provider != ANY))


def _kinds(provider: str | None) -> list[type[Provider]]:
    names = [name for name in _PROVIDERS if provider in (None, ANY, name)]
    return [getattr(import_module(f".{name}.provider", __name__), _PROVIDERS[name]) for name in names]


def _usable(environment: Environment) -> Environment:
    """Without the primary provider, one that has nothing to build here could only refuse, so the next is the main."""
    main, others = environment.provider, environment.others
    if not main.is_primary and others and not main.available_ops(environment.default_accelerator):
        return environment.of(others[0])
    return environment


def why_release_unsupported(release: str) -> UsageError | None:
    """Return the error with which this version of DeepSpeed is refused, or None. An empty version is accepted."""
    from .deepspeed import releases

    return releases.why_unsupported(release)


def install_command(installer: str, release: str) -> str:
    """Return the command that installs DeepSpeed where there is no CUDA toolkit. An empty version means the newest."""
    from .deepspeed import releases

    # Its setup.py looks for nvcc once it sees a GPU. Early releases have no cpu accelerator that works by itself.
    no_gpu = "CUDA_VISIBLE_DEVICES=" if releases.always_picks_cuda(release) else "DS_ACCELERATOR=cpu"
    return f"{no_gpu} DS_BUILD_OPS=0 {installer} install deepspeed{release and f'=={release}'}"


def active_environment() -> str | None:
    """Return the folder of the activated virtual or conda environment, if it has torch. DeepSpeed's comes first."""
    from ..errors import UsageError

    folders = list(filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))))
    for provider in (None, ANY):
        for folder in folders:
            with suppress(UsageError):
                find_environment(folder, provider)
                return folder
    return None


def choose_ops(
    environment: Environment, accelerator: str, text: str | None, implied: Collection[str] | None = None
) -> OpChoice:
    """Return what `--ops` means here, with the ops that configurations imply. With neither, the default set."""
    from ..model.ops import ALL, OpChoice, parse_ops

    provider = environment.provider
    if text is None and implied is None:
        return OpChoice(tuple(environment.default_ops(accelerator)))
    available = environment.available_ops(accelerator)
    if not available:
        environment.default_ops(accelerator)  # This refuses an environment without DeepSpeed.
    owner = f"{provider.title} {provider.version} on the {accelerator} accelerator"
    names = [] if text is None else parse_ops(text, available, owner)
    if implied is not None:
        names += sorted({*implied, *provider.unasked_ops(accelerator)}.intersection(available).difference(names))
    return OpChoice(tuple(available if ALL in names else names), frozenset(names) - {ALL}, ALL in names)
