"""Publishes what a recorded job has made for itself, such as Triton's kernels."""

from __future__ import annotations

import shlex
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from ..cache.publisher import Publisher
from ..cache.reader import Cache
from ..cache.storage.location import without_credentials
from ..errors import BuildError, DsprebuildError
from ..messages import say
from ..model.manifest import Identity, Manifest, Provenance, Requirements
from ..model.providers import PROVIDERS
from ..model.request import BuildRequest
from ..node.facts import Node
from ..node.finding import find_environment
from ..node.hashing import content_of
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
    """Publish all that lies beside a recorder's socket. If that fails, keep it, since the job may have taken hours."""
    try:
        return _publish_all(address, settings)
    except (DsprebuildError, OSError, KeyboardInterrupt) as error:
        if not (spare := _keep(address, settings)):
            raise
        copy = shlex.join(["dsprebuild", "copy", spare, without_credentials(settings.cache)])
        raise BuildError(
            f"The recording was not published. {str(error) or 'Interrupted.'}\n",
            fix=f"It is kept, so the job need not run again. Publish it with this, and then delete {spare}:\n  {copy}",
        ) from None


def _keep(address: str, settings: Settings) -> str | None:
    """Publish into a new cache of this user's and return that, unless nothing is new or no disk has room."""
    for parent in (settings.build_dir, Path(tempfile.gettempdir())):
        with suppress(DsprebuildError, OSError), ExitStack() as undo:
            parent.mkdir(parents=True, exist_ok=True)
            spare = settings._replace(cache=tempfile.mkdtemp(prefix="dsprebuild-recording-", dir=parent), upstream=())
            undo.callback(shutil.rmtree, spare.cache)
            Publisher(Cache.open(spare)).prepare()
            if not _publish_all(address, spare).published:
                return None
            undo.pop_all()
            return spare.cache
    return None


def _publish_all(address: str, settings: Settings) -> Outcome:
    outcome, cache = Outcome(), without_credentials(settings.cache)
    for python, name, folder in collecting_folders(address):
        provider = provider_in(find_environment(python), PROVIDERS[name])
        say(f"Publishing what is new among the command's {provider.kind.title} {name} to {cache}.")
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
