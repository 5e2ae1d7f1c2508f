"""Publishes what a recorded job has made for itself, such as Triton's kernels. Nothing is compiled here."""

from __future__ import annotations

from pathlib import Path

from ..cache.reader import Cache
from ..load.store import content_of
from ..model.manifest import Identity, Manifest, Provenance, Requirements
from ..node.facts import Node
from ..providers.base import Collected, Provider
from ..resolver.resolver import Miss, open_resolver
from ..settings import Settings
from .build import Outcome, keys_of_builder, publish_own_wheel
from .build_folder import BuildFolder
from .checks import BuiltOp
from .finishing import Failure, Finisher
from .plan import Plan


def publish_collected(provider: Provider, folder: Path, settings: Settings) -> Outcome:
    """Publish the new ops that a provider finds in a job's folder. Those that the job was served count as cached."""
    signing_key, trusted = keys_of_builder(settings)
    host, cache = Node(provider.environment, trusted), Cache.open(settings)
    resolver = open_resolver(provider.environment, settings)
    resolver.node = host
    build_folder = BuildFolder(settings.build_dir, provider.stack)
    finisher = Finisher(provider, host, cache, build_folder, signing_key, 1, resolver.revoked)
    cached = []
    with build_folder.occupied():
        for each in provider.collect(folder):
            request = resolver.request_for(each.op, "")
            if each.file:
                finisher.finish([BuiltOp(_manifest(provider, host, each, each.file), each.file.parent)])
            elif isinstance(found := resolver.published(request), Miss):
                reason = found.rejections[0].reason if found.rejections else "the cache has lost it"
                finisher.failures.append(Failure(each.op, "served to the job", reason))
            else:
                cached.append(found)
    publish_own_wheel(cache, signing_key)
    return Outcome(Plan(cached, [], []), finisher.published, finisher.failures)


def _manifest(provider: Provider, host: Node, collected: Collected, file: Path) -> Manifest:
    kind, content = provider.kind, content_of(file)
    inputs = {path: host.digest(kind.name, path) or "" for path in collected.inputs}
    return Manifest(
        Identity(collected.op, provider.environment.accelerator_for(kind), kind.name, provider.stack, inputs),
        Requirements(None, collected.archs, (), (), (), {}),
        Provenance(provider.version, content.sha256, kind.describe(provider.version), "", {}, ()),
        {file.name: content},
    )
