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
from ..errors import DsprebuildError, MissError, UntrustedError
from ..load.local import LocalOps
from ..load.setup import has_op_wheels
from ..model.selection import OpRequest
from ..model.wheel import HOOK_PROJECT
from ..node.environment import Environment
from ..resolver.lookups import records_for, records_for_any_hardware
from ..resolver.resolver import Resolver
from ..settings.keys import read_trusted_keys
from .advice import Miss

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


def for_pip_route(miss: Miss, request: OpRequest, resolver: Resolver) -> Miss:
    """Make the miss of an environment that has op wheels name a command that works there."""
    environment, settings = resolver.node.environment, resolver.settings
    if not environment.provider.is_primary:  # A job compiles such an op as a rule, and should not wait for advice.
        return miss
    if settings.on_miss in ("build", "wait") or not miss.is_curable or not has_op_wheels(environment.path):
        return miss
    if not settings.origins.keys() & {"cache", "upstream"}:
        if origin := origin_of(environment):
            return _from_origin(miss, request, resolver, origin)
        if not resolver.local_ops.artifacts(request.op) and not resolver.cache.exists():
            reason = f"{_NOT_INSTALLED}, and no cache is set; if the wheels came from one, give that as --cache"
            miss = miss._replace(reason=reason)
    return _with_a_builder(miss, resolver)


def _from_origin(miss: Miss, request: OpRequest, resolver: Resolver, origin: str) -> Miss:
    origins = {**resolver.settings.origins, "cache": "the installed wheels"}
    there = Resolver(
        resolver.settings._replace(cache=origin, origins=origins, token=None, timeout=_SECONDS), resolver.node
    )
    try:
        with closing(there):
            return miss._replace(
                command=_install_line(there, request),
                cache=str(there.cache),
                reason=f"{_NOT_INSTALLED}, but this cache, which the others came from, has one",
                advice="Install it",
                is_untrusted=False,
                revoke_first="",
            )
    except (MissError, UntrustedError) as error:
        return error.miss or miss
    except DsprebuildError as error:
        reason = f"{_NOT_INSTALLED}, and this cache, which the others came from, can't be read here: {error.cause}"
        advice = "Where that cache can be read, install the op from it, or else build it"
        return _with_a_builder(miss._replace(cache=origin, reason=reason.rstrip("."), advice=advice), resolver)


def _install_line(there: Resolver, request: OpRequest) -> str:
    """Name each training op that is missing, so that the job does not stop again at its next one."""
    environment, accelerator = there.node.environment, request.accelerator
    here = records_for(there, accelerator, [request.op])
    ops = [request.op, *environment.provider.default_ops(accelerator)]
    builds = records_for_any_hardware(there, accelerator, ops, must_exist=False)
    local = LocalOps(environment, stores=[])
    installed = {each.artifact.id for op in local.names() for each in local.artifacts(op)}
    # A twin that ranks higher may not run on this node, so this node's own choice takes its place.
    wheels = {record.wheel.project: record for record in (*best_of_each_project(builds), *here)}
    missing = [record for record in wheels.values() if record.artifact.id not in installed]
    require_vouched(there.cache, missing, read_trusted_keys(there.settings.trusted_keys))
    pins = sorted(url_pin(there.cache.storage.url, record.wheel) for record in missing)
    return _installing(environment.python, bool(environment.package_folders("pip")), pins)


def _with_a_builder(miss: Miss, resolver: Resolver) -> Miss:
    """The pins bring only the base install, in which `fix` would stop for lack of the build extra."""
    if resolver.settings.python_that_builds or (find_spec("elftools") and find_spec("rattler")):
        return miss
    with_extra = f"{HOOK_PROJECT}[build]=={metadata.version(HOOK_PROJECT)}"
    first = _installing(sys.executable, bool(find_spec("pip")), [with_extra])
    return miss._replace(first=first, program=shlex.join([sys.executable, "-m", "dsprebuild"]))


def _installing(python: str, has_pip: bool, requirements: list[str]) -> str:
    program = [python, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", python]
    return shlex.join([*program, *requirements])
