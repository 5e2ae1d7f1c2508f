"""`dsprebuild pin` and `dsprebuild init`: the two ways to connect an environment to its ops."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from ..accelerators import has_gpus
from ..cache.maintenance.verify import require_trust
from ..cache.pins import index_url, install_caveat, options_for, stack_index_url, url_pin, wheels_to_install
from ..cache.reader import Cache
from ..cache.storage import open_storage
from ..cache.storage.location import without_credentials
from ..errors import ForbiddenError, MissError, UnreachableError, UsageError
from ..lookups import built_ops, required_records
from ..messages import say
from ..model import HOOK_PROJECT
from ..model.request import BuildRequest
from ..model.wheel import Record, Wheel
from ..node.finding import find_environment
from ..package_lookups import required_packages
from ..resolver.records import records_for
from ..resolver.resolver import Resolver
from ..settings import (
    Settings,
    config_files,
    environment_file,
    fix_file,
    merge_settings,
    read_config_file,
    saved_settings,
    variable_name,
)
from ..settings.editing import write_settings
from . import options
from .json_output import print_json, warn_of_missing_hook
from .scope import Scope, default_python, scope_of
from .site import pin_site

_PATIENCE_SECONDS = 3


@click.command()
@options.ops
@options.packages
@options.hardware
@options.python
@options.described
@options.cache
@click.option("--hashes", is_flag=True, help="Add each wheel's hash, for pip's --require-hashes.")
@click.option("--urls", is_flag=True, help="Give each wheel's URL, so that the environment remembers this cache.")
@click.option("--site", is_flag=True, help="Print the one requirement that sets any environment up for this cache.")
@click.option("--trusted-keys", metavar="FILES", type=options.LOCATION, help="With --site: change the site's keys.")
@click.option("--on-miss", metavar="error|build|wait|jit", help="With --site: change what its jobs do on a miss.")
@click.option("--public-url", metavar="URL", help="With --site: the address at which nodes read this cache.")
@options.as_json
def pin(hashes: bool, urls: bool, site: bool, as_json: bool, **given: Any) -> None:
    """Print exact requirements for pip or uv: the one that sets an environment up, or the hook and its ops.

    --site publishes the site's wheel if the cache lacks it, or if its settings change. Without --site, it pins the ops
    themselves, for images and air gaps: for all hardware, unless --arch and --cpu say which. With trusted_keys set, it
    checks those wheels, and gives each by its URL and hash. With --package and no --ops, it pins only those packages.

    \b
    Examples:
      dsprebuild pin --site --cache https://ops.example.org --trusted-keys site.pub --on-miss wait

    \b
      dsprebuild pin --cache https://ops.example.org --urls > ops.txt
      pip install -r ops.txt

    \b
      dsprebuild pin --cache https://ops.example.org > ops.txt
      pip install --extra-index-url https://ops.example.org/simple -r ops.txt
    """
    for_site = {name: given.pop(name) for name in ("trusted_keys", "on_miss", "public_url")}
    if site:
        python, cache = given.pop("python"), given.pop("cache")
        options.refuse(given, "says nothing about a site's line, which is the same for every environment")
        pin_site(python or default_python(), cache, **for_site, hashes=hashes, urls=urls, as_json=as_json)
    else:
        options.refuse(for_site, "only applies to --site")
        _pin_ops(hashes, urls, as_json, given)


def _pin_ops(hashes: bool, urls: bool, as_json: bool, given: dict[str, Any]) -> None:
    scope = scope_of(**given)
    resolvers, keys = scope.resolvers(), scope.settings.read_keys()
    cache, packages = resolvers[0].cache, required_packages(resolvers[0], scope.package_request)
    ops = [] if scope.has_only_packages else _op_records(scope, resolvers, keys)
    sources = _sources(cache, [*ops, *packages], keys)
    if scope.has_only_packages:
        sources = {wheel: each for wheel, each in sources.items() if wheel.project != HOOK_PROJECT}
    urls = urls or bool(keys)  # For a bare name, the cache's page could offer another wheel.
    pins = [url_pin(source.storage.url, wheel) if urls else wheel.pin for wheel, source in sources.items()]
    if hashes:
        pins = [f"{pin} --hash=sha256:{wheel.content.sha256}" for pin, wheel in zip(pins, sources)]
    pins += options_for(sources)
    used = [member for member in cache.members if member in sources.values()]
    indexes = list(map(index_url, used))
    whole = [] if urls else [record.wheel for record in packages if record.wheel in sources]
    stack_indexes = sorted({stack_index_url(sources[wheel].storage.url, wheel) for wheel in whole})
    if as_json:
        print_json(index_url=indexes[0], extra_index_urls=[*indexes[1:], *stack_indexes], requirements=pins)
        return
    click.echo("\n".join([*(f"--extra-index-url {index}" for index in stack_indexes), *pins]))
    if not urls and used != cache.members[:1] and not scope.has_only_packages:
        flags = shlex.join(word for index in indexes for word in ("--extra-index-url", index))
        say(f"These include wheels of an upstream cache, so give the installer: {flags}")
    for caveat in filter(None, map(install_caveat, used)):
        say(caveat)


def _op_records(scope: Scope, resolvers: list[Resolver], keys: list[bytes]) -> list[Record]:
    """Return the builds to pin: those that the given hardware would take, or else those for any hardware."""
    cache = resolvers[0].cache
    named = scope.ops and not scope.ops.is_everything and scope.ops.names
    ops = named or built_ops(resolvers[0], scope.accelerator)
    if scope.archs or scope.levels:
        records = [record for resolver in resolvers for record in required_records(resolver, scope.accelerator, ops)]
    elif named:
        records = required_records(resolvers[0], scope.accelerator, ops, any_hardware=True)
    else:
        records, _ = records_for(resolvers[0], scope.accelerator, ops, any_hardware=True)
    if not records:
        for op in ops:
            for record in cache.index(scope.environment.key_of(op), op).understood:
                require_trust(record, keys)
        build = BuildRequest(accelerator=scope.accelerator, python=scope.environment.python).command(str(cache))
        arch = ", with --arch for your GPUs" if has_gpus(scope.accelerator) else ""
        raise MissError(f"The cache at {cache} has no ops for {scope.environment}.", fix=f"Run `{build}` first{arch}.")
    return records


def _sources(cache: Cache, records: list[Record], keys: list[bytes]) -> dict[Wheel, Cache]:
    """Return the wheels to install, each with the first of the chain's caches that lists it."""
    if cache.faults:
        cause = f"Pins last, so none is made while one cache's revocations are unknown. {cache.faults[0].cause}"
        raise UnreachableError(cause, fix=cache.faults[0].fix)
    *earlier, last = cache.members
    ops = {(record.artifact.stack.key, record.artifact.op) for record in records}
    found: dict[Wheel, Cache] = {}
    for member in reversed(earlier):
        listed = [record.wheel for key, op in ops for record in member.index(key, op).records]
        found.update(dict.fromkeys([*member.hook_wheels(), *listed], member))
    return {wheel: found.get(wheel, last) for wheel in wheels_to_install(cache, records, keys)}


@click.command()
@options.cache
@options.store
@click.option("--on-miss", metavar="error|build|wait|jit", help="What a job does when nothing fits.")
@click.option("--trusted-keys", metavar="FILES", type=options.LOCATION, help="Public key files, separated by commas.")
@options.python
@click.option("--file", type=click.Path(dir_okay=False, path_type=Path), help="Write this file instead.")
@click.option("--no-check", is_flag=True, help="Do not ask the cache, as where an image is built without a network.")
def init(python: str | None, file: Path | None, no_check: bool, **flags: str | None) -> None:
    """Write the environment's configuration file, which every rank on every node reads.

    Launchers don't forward our variables, so a job on several nodes needs it. Other lines of an existing
    file are kept. A server that does not answer as a cache is refused.

    \b
    Examples:
      dsprebuild init --cache /shared/ops
      dsprebuild init --python /opt/train/bin/python --cache s3://bucket/ops --trusted-keys site.pub
    """
    python = python or default_python()
    environment = find_environment(python) if python else None
    prefix = environment.prefix if environment else Path(sys.prefix)
    file = file or environment_file(prefix)
    given = {name: value for name, value in flags.items() if value is not None}
    settings = _checked(given, file, prefix)
    if "cache" in given and not no_check and not settings.cache.startswith("s3://"):
        _require_answer(settings)
    write_settings(file, {**_cache_of_variable(settings, [file, *config_files(prefix)]), **given})
    if (cache := given.get("cache")) and cache != without_credentials(cache):
        say(f"Warning: whoever can read {file} can now read the credentials in the cache's URL.")
    click.echo(file)
    if environment:
        warn_of_missing_hook(environment)
    elif file == environment_file(prefix) and not find_spec("deepspeed"):
        say(f"Note: {sys.executable} has no DeepSpeed. To set up a training environment, name it with --python.")
    if "cache" in given and "trusted_keys" not in given:
        with suppress(UsageError):  # While another setting is wrong, jobs load nothing.
            _tell_of_keys(prefix, environment.path if environment else ())


def _tell_of_keys(prefix: Path, path: Iterable[Path]) -> None:
    """Say that a newly named cache does not end the keys that the environment had."""
    if origin := saved_settings(prefix, path).origins.get("trusted_keys"):
        way_out = " `dsprebuild fix --undo` gives them up." if origin == str(fix_file(prefix)) else ""
        say(f"Note: jobs still load only what the keys from {origin} have signed.{way_out}")


def _cache_of_variable(settings: Settings, files: list[Path]) -> dict[str, str]:
    """Return DSPREBUILD_CACHE as a setting for remote ranks, unless that would override a file or store a password."""
    if settings.origins.get("cache") != variable_name("cache"):
        return {}
    if settings.cache != without_credentials(settings.cache):
        say("DSPREBUILD_CACHE holds credentials, so it was not saved. To save it all the same, give it as --cache.")
        return {}
    is_named = any("cache" in read_config_file(file) for file in files if os.path.exists(file))
    return {} if is_named else {"cache": settings.cache}


def _require_answer(settings: Settings) -> None:
    """Ask the cache as a job would. An empty folder or server of ours will do, since the first build fills it."""
    with closing(Cache.open(settings._replace(timeout=min(settings.timeout, _PATIENCE_SECONDS)))) as cache:
        try:
            cache.refuse_index_url()
            exists = cache.exists()
            answers = exists or not cache.storage.is_remote or cache.storage.read("healthz") == b"ok\n"
        except ForbiddenError as error:
            fix = "Put a token into ~/.netrc as this host's password, where jobs, pip and uv all find it."
            raise ForbiddenError(error.cause, fix=fix if cache.storage.is_remote else error.fix) from None
        except UnreachableError as error:
            raise UnreachableError(error.cause, fix=f"{error.fix} To save it all the same, add --no-check.") from None
        if not answers:
            fix = "Check the address. If nothing has been published there yet, add --no-check."
            raise UnreachableError(f"There is no cache at {cache}.", fix=fix)
        if not exists:
            say(f"Note: nothing is published at {cache} yet.")


def _checked(given: dict[str, str], file: Path, prefix: Path) -> Settings:
    """Return the settings as they will be. Whatever would break every job is refused now."""
    others = [each for each in config_files(prefix) if each.absolute() != file.absolute()]
    try:
        settings = merge_settings(given, os.environ, [file, *others])
    except UsageError:  # The file is new, or this command repairs it.
        settings = merge_settings(given, os.environ, others)
    if "trusted_keys" in given:
        settings.read_keys()
    if "cache" in given and not settings.cache.startswith("s3://"):  # Opening a bucket needs credentials.
        open_storage(settings)
    return settings
