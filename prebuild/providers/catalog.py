"""Questions to all the providers of an environment."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from ..errors import UsageError
from ..formats import OP_PATTERN
from ..model.ops import ALL, OpChoice, parse_ops
from ..model.providers import kind_of
from ..node.environment import Environment, lacking
from .base import Provider, provider_in
from .deepspeed.releases import install_variables as install_variables
from .deepspeed.releases import why_release_unsupported as why_release_unsupported


def providers_in(environment: Environment) -> list[Provider]:
    return [provider_in(environment, kind) for kind in environment.providers]


def provider_of(environment: Environment, op: str) -> Provider:
    return provider_in(environment, kind_of(op))


def required_providers(environment: Environment) -> list[Provider]:
    """Return those whose ops a job stops for."""
    return [provider for provider in providers_in(environment) if not provider.kind.is_optional]


def require_support(environment: Environment, accelerator: str) -> None:
    environment.require_support(accelerator)
    for provider in required_providers(environment):
        provider.require_support()


def available_ops(environment: Environment, accelerator: str) -> list[str]:
    """Return the ops that can be built by their names."""
    return [op for provider in providers_in(environment) for op in provider.available_ops(accelerator)]


def default_ops(environment: Environment, accelerator: str) -> list[str]:
    return [op for provider in providers_in(environment) for op in provider.default_ops(accelerator)]


def training_set(environment: Environment, accelerator: str) -> list[str]:
    """Return the default ops that a job would stop for."""
    return [op for op in default_ops(environment, accelerator) if not kind_of(op).is_optional]


def unasked_ops(environment: Environment, accelerator: str) -> list[str]:
    return [op for provider in providers_in(environment) for op in provider.unasked_ops(accelerator)]


def likely_ops(environment: Environment, accelerator: str) -> list[str]:
    return [op for provider in providers_in(environment) for op in provider.likely_ops(accelerator)]


def warnings_about(environment: Environment) -> Iterator[tuple[str, str]]:
    for provider in providers_in(environment):
        yield from provider.warnings()


def ops_in_config(environment: Environment, source: str) -> set[str]:
    if not (providers := required_providers(environment)):
        error = lacking(environment.python, "deepspeed")
        raise UsageError(f"A configuration names DeepSpeed's ops, and {error.cause}", fix=error.fix)
    return {op for provider in providers for op in provider.ops_in_config(source)}


def choose_ops(
    environment: Environment, accelerator: str, text: str | None, implied: Collection[str] | None = None
) -> OpChoice:
    """Return what `--ops` means here, with the ops that configurations imply. With neither, the default set."""

    def is_recorded(op: str) -> bool:
        return bool(re.fullmatch(OP_PATTERN, op)) and kind_of(op).is_recorded(op)

    available = available_ops(environment, accelerator)
    owner = f"{environment} on the {accelerator} accelerator"
    names = [] if text is None else parse_ops(text, available, owner, is_recorded)
    if implied is not None:
        names += sorted({*implied, *unasked_ops(environment, accelerator)}.intersection(available).difference(names))
    elif text is None and (defaults := default_ops(environment, accelerator)):
        return OpChoice(tuple(defaults))
    elif text is None:
        raise UsageError(
            f"{environment.python} has no package whose ops can be built by their names, such as deepspeed.",
            fix="Name your training environment with --python. `build --record` builds other projects' extensions.",
        )
    chosen = [op for op in dict.fromkeys([*available, *names] if ALL in names else names) if op != ALL]
    return OpChoice(tuple(chosen), frozenset(names) - {ALL}, ALL in names)
