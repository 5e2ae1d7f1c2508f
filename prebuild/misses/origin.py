"""Advice for an environment whose ops came through pip or uv, and which has no cache set.

Both installers note the URL of a wheel that they were given by URL, less any password. That tells which cache the
user installed from. It is used only for advice: nothing is loaded from there, and no token goes there.
"""

from __future__ import annotations

import json
import re
import shlex
import sys
from contextlib import closing, suppress
from importlib import metadata
from importlib.util import find_spec

from ..cache.pins import best_of_each_project, url_pin
from ..cache.storage.location import without_credentials
from ..cache.vouching import require_vouched
from ..errors import DsprebuildError, UntrustedError
from ..load.local import LocalOps, has_op_wheels
from ..model.providers import kind_of
from ..model.selection import OpRequest
from ..model.wheel import HOOK_PROJECT, Record
from ..node.environment import Environment
from ..providers.catalog import training_set
from ..resolver.records import records_for
from ..resolver.resolver import Miss, Resolver
from ..settings.keys import read_trusted_keys
from .advice import Advice
from .explain import explain

_SECONDS = 2  # The job has failed already, and may have no network.
_WHEEL_URL = re.compile(rf"((?:file|https?)://[!-~]{{1,500}}?)/(?:v\d+/)?wheels/[0-9a-f]{{16}}/{HOOK_PROJECT}\w*-")
_NOT_INSTALLED = "no wheel that fits is installed"


def origin_of(environment: Environment) -> str | None:
    """Return the cache from which one of our wheels was last installed by its URL."""
    notes = environment.package_folders(f"{HOOK_PROJECT}*.dist-info/direct_url.json")
    with suppress(OSError, ValueError, LookupError, TypeError):
        for note in sorted(notes, key=lambda note: note.stat().st_mtime, reverse=True):
            if found := _WHEEL_URL.match(json.loads(note.read_bytes())["url"]):
                return without_credentials(found[1])
    return None


def advise(resolver: Resolver, miss: Miss) -> Advice:
    """Explain a miss, with a command that also works in an environment that has op wheels."""
    advice, environment, settings = explain(resolver, miss), resolver.environment, resolver.settings
    provider = kind_of(advice.op)
    # A job that may compile the op, or that is about to get it, should not wait for advice.
    if resolver.is_elsewhere or provider.is_optional or settings.on_miss in ("build", "wait"):
        return advice
    if not advice.is_curable or not has_op_wheels(environment.path, provider):
        return advice
    if not settings.origins.keys() & {"cache", "upstream"}:
        if origin := origin_of(environment):
            return _from_origin(advice, miss.request, resolver, origin)
        if not resolver.local_ops.artifacts(advice.op) and not resolver.cache.exists():
            reason = f"{_NOT_INSTALLED}, and no cache is set; if the wheels came from one, give that as --cache"
            advice = advice._replace(reason=reason)
    return _with_a_builder(advice, resolver)


def _from_origin(advice: Advice, request: OpRequest, resolver: Resolver, origin: str) -> Advice:
    origins = {**resolver.settings.origins, "cache": "the installed wheels"}
    there = Resolver(
        resolver.settings._replace(cache=origin, origins=origins, token=None, timeout=_SECONDS), resolver.node
    )
    try:
        with closing(there):
            here, misses = records_for(there, request.accelerator, [request.op])
            if misses:
                return advise(there, misses[0])
            return advice._replace(
                command=_install_line(there, request, here),
                cache=str(there.cache),
                reason=f"{_NOT_INSTALLED}, but this cache, which the others came from, has one",
                lead="Install it",
                is_untrusted=False,
                revoke_first="",
            )
    except UntrustedError:
        return advice
    except DsprebuildError as error:
        reason = f"{_NOT_INSTALLED}, and this cache, which the others came from, can't be read here: {error.cause}"
        lead = "Where that cache can be read, install the op from it, or else build it"
        return _with_a_builder(advice._replace(cache=origin, reason=reason.rstrip("."), lead=lead), resolver)


def _install_line(there: Resolver, request: OpRequest, here: list[Record]) -> str:
    """Name each training op that is missing, so that the job does not stop again at its next one."""
    environment, accelerator = there.environment, request.accelerator
    builds, _ = records_for(
        there, accelerator, [request.op, *training_set(environment, accelerator)], any_hardware=True
    )
    local = LocalOps(environment)
    installed = {each.artifact.id for op in local.names() for each in local.artifacts(op)}
    # A twin that ranks higher may not run on this node, so this node's own choice takes its place.
    wheels = {record.wheel.project: record for record in (*best_of_each_project(builds), *here)}
    missing = [record for record in wheels.values() if record.artifact.id not in installed]
    require_vouched(there.cache, missing, read_trusted_keys(there.settings.trusted_keys))
    pins = sorted(url_pin(there.cache.storage.url, record.wheel) for record in missing)
    return _installing(environment.python, bool(environment.package_folders("pip")), pins)


def _with_a_builder(advice: Advice, resolver: Resolver) -> Advice:
    """The pins bring only the base install, in which `fix` would stop for lack of the build extra."""
    if resolver.settings.python_that_builds or (find_spec("elftools") and find_spec("rattler")):
        return advice
    with_extra = f"{HOOK_PROJECT}[build]=={metadata.version(HOOK_PROJECT)}"
    first = _installing(sys.executable, bool(find_spec("pip")), [with_extra])
    return advice._replace(first=first, program=shlex.join([sys.executable, "-m", "dsprebuild"]))


def _installing(python: str, has_pip: bool, requirements: list[str]) -> str:
    program = [python, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", python]
    return shlex.join([*program, *requirements])
