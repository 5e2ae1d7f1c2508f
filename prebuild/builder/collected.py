"""Publishes what a recorded job has made for itself, such as Triton's kernels."""

from __future__ import annotations

from pathlib import Path

from ..load.store import content_of
from ..messages import say
from ..model.manifest import Identity, Manifest, Provenance, Requirements
from ..model.providers import PROVIDERS
from ..model.request import BuildRequest
from ..node.facts import Node
from ..node.finding import find_environment
from ..providers.base import Collected, Provider, provider_in
from ..providers.recording import collecting_folders
from ..resolver.resolver import Miss
from ..settings import Settings
from .checks import BuiltOp
from .finishing import Finisher
from .plan import Failure, Outcome
from .site import publish_own_wheel
from .workshop import Workshop


def publish_collected(address: str, settings: Settings) -> Outcome:
    outcome = Outcome()
    for python, name, folder in collecting_folders(address):
        provider = provider_in(find_environment(python), PROVIDERS[name])
        say(f"Publishing what is new among the command's {provider.kind.title} {name}.")
        outcome = outcome.merged(_publish_folder(provider, folder, settings))
    return outcome


def _publish_folder(provider: Provider, folder: Path, settings: Settings) -> Outcome:
    """Publish the new ops that a provider finds in a job's folder. Those that the job was served count as cached."""
    settings = settings._replace(build_dir=folder / "build")  # Nothing is compiled, so no other build is waited for.
    workshop, outcome = Workshop(provider.environment, BuildRequest(), settings, provider.kind.name), Outcome()
    finisher, resolver = Finisher(workshop, provider, outcome), workshop.resolver
    for each in provider.collect(folder):
        if each.file:
            finisher.finish([BuiltOp(_manifest(provider, workshop.host, each, each.file), each.file.parent)])
        elif isinstance(found := resolver.published(resolver.request_for(each.op, "")), Miss):
            reason = found.rejections[0].reason if found.rejections else "the cache has lost it"
            outcome.failures.append(Failure(each.op, "served to the job", reason))
        else:
            outcome.plan.cached.append(found)
    publish_own_wheel(workshop.cache, workshop.signing_key)
    return outcome


def _manifest(provider: Provider, host: Node, collected: Collected, file: Path) -> Manifest:
    kind, content = provider.kind, content_of(file)
    inputs = {path: host.digest(kind.name, path) or "" for path in collected.inputs}
    return Manifest(
        Identity(collected.op, provider.environment.accelerator_for(kind), kind.name, provider.stack, inputs),
        Requirements(None, collected.archs, (), (), (), {}),
        Provenance(provider.version, content.sha256, kind.describe(provider.version), "", {}, ()),
        {file.name: content},
    )
