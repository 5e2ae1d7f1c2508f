"""Setting an environment up: it gets its packages, its caches' addresses and the hook. Jobs work after each step."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from ..builder.packing import pack_own_wheel
from ..cache.chain import open_chain
from ..cache.contents import wheel_metadata
from ..cache.locks import best_effort_lock
from ..cache.pins import url_pin
from ..cache.publisher import Publisher, describe_wheel
from ..cache.reader import Cache
from ..cache.vouching import downloaded
from ..files import make_public_folder, write_public_file
from ..installer.packages import install_beside, install_packages, lacking_for, packages_in
from ..installer.programs import INSTALL_SECONDS, find_installer
from ..installer.wheels import download_checked
from ..messages import say
from ..model.wheel import Record
from ..node.environment import Environment
from ..settings import Settings, fix_file
from ..settings.editing import write_settings
from ..settings.keys import dump_trusted_keys
from . import project
from .caches import cache_inside, own_cache, settings_to_save
from .keys import keys_file
from .plan import FixPlan
from .receipt import Receipt, lock_file, pins_of
from .room import forget_unfinished_hook


@contextmanager
def turn_to_change(environment: Environment) -> Iterator[None]:
    """Keep two runs, as on two nodes of a job, from installing over each other and from losing each other's notes."""
    with suppress(OSError):
        make_public_folder(lock_file(environment).parent)
    waiting = f"Waiting for another `fix` of {environment.prefix}, for at most {INSTALL_SECONDS} s."
    with best_effort_lock(lock_file(environment), wait=INSTALL_SECONDS, mode=0o664, on_wait=lambda: say(waiting)):
        yield


def set_up(plan: FixPlan, caches: Sequence[str], records: Sequence[Record]) -> None:
    """Let jobs find `records` in `caches`. The receipt comes first, so that `--undo` covers an interrupted run."""
    environment = plan.environment
    if plan.settings.cache == str(cache_inside(environment)):
        _copy_inside(plan.settings, records)
    remember(environment, records, brings_hook=plan.installs_hook and not environment.has_hook)
    if plan.has_ops and (changes := settings_to_save(environment, caches)):
        if plan.keys:
            write_public_file(file := keys_file(environment.prefix), dump_trusted_keys(plan.keys))
            changes["trusted_keys"] = [str(file)]
        write_settings(fix_file(environment.prefix), changes)
    wheel = project.add_hook(plan.project, environment.python) if plan.project else None
    if plan.installs_hook:
        say(f"Installing dsprebuild's hook into {environment.prefix}.")
        hook = wheel or _hook_in_a_cache(environment, plan.settings)
        forget_unfinished_hook(environment)
        # The trial load compiles the few modules that jobs import.
        install_beside(find_installer(environment), environment, ["--no-compile", hook])
    if plan.to_remove:
        find_installer(environment).remove(plan.to_remove)


def add_packages(environment: Environment, sources: Sequence[tuple[Settings, Record]]) -> None:
    """Install packages' wheels, each from the cache that its settings name, and note what that has added."""
    before, receipt = packages_in(environment), Receipt.read(environment)
    theirs = before.keys() - receipt.still_added(before)
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as scratch:
        wheels = [download_checked(open_chain(settings), record, Path(scratch)) for settings, record in sources]
        pins = [_package_in_a_cache(environment, *source, file) for source, file in zip(sources, wheels)]
        say(f"Installing {', '.join(record.wheel.project for _, record in sources)} into {environment.prefix}.")
        lacking = lacking_for(environment, map(wheel_metadata, wheels))
        coming: set[str] = {canonicalize_name(each.name) for each in lacking}
        coming |= {record.wheel.pin for _, record in sources if record.wheel.project not in theirs}
        receipt._replace(added=receipt.added | coming).write(environment)  # We may be killed before the exact list.
        try:
            install_packages(find_installer(environment), environment, pins, lacking)
        finally:
            added = {name: each for name, each in packages_in(environment).items() if name not in theirs}
            receipt._replace(added=pins_of(added)).write(environment)


def remember(environment: Environment, records: Sequence[Record], *, brings_hook: bool = False) -> None:
    """Note these builds in the receipt and, before the hook first comes, the packages that are there."""
    receipt = Receipt.read(environment).with_builds(record.artifact for record in records)
    if brings_hook and receipt.had is None:
        receipt = receipt._replace(had=frozenset(packages_in(environment)))
    receipt.write(environment)


def open_own(environment: Environment, settings: Settings) -> Settings:
    """Return the settings that name our own cache. One inside the environment is for all its users to read."""
    if (cache := own_cache(environment)) == str(cache_inside(environment)):
        make_public_folder(Path(cache))
    return settings._replace(cache=cache)


def _copy_inside(settings: Settings, records: Sequence[Record]) -> None:
    """Bring in what the user's default cache has, since the environment's other users can't read that."""
    make_public_folder(Path(settings.cache))
    chain, inside = open_chain(settings), Cache.open(settings)
    Publisher(inside).prepare()
    for record in records:
        if record not in inside.index(record.artifact.stack.key, record.artifact.op).records:
            with downloaded(chain, record.wheel) as file:
                Publisher(inside).publish(record, file)


def _is_open(cache: Cache, settings: Settings) -> bool:
    """Tell whether an installer can read the cache with no token of ours."""
    return not cache.storage.is_remote or (str(cache) == settings.cache == cache.storage.url and not settings.token)


def _package_in_a_cache(environment: Environment, settings: Settings, record: Record, file: Path) -> str:
    """Return a package's requirement, with its hash and an address that lasts, since `pip freeze` repeats it."""
    cache, artifact = Cache.open(settings), record.artifact
    if not (_is_open(cache, settings) and record in cache.index(artifact.stack.key, artifact.op).records):
        cache = Cache.open(open_own(environment, settings))
        Publisher(cache).prepare()
        Publisher(cache).publish(record, file)
    return url_pin(cache.storage.url, record.wheel)


def _hook_in_a_cache(environment: Environment, settings: Settings) -> str:
    """Return the hook's requirement, with an address that lasts, since `pip freeze` repeats it."""
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as scratch:
        wheel, cache = describe_wheel(file := pack_own_wheel(Path(scratch))), Cache.open(settings)
        if _is_open(cache, settings) and wheel in cache.hook_wheels():
            return url_pin(cache.storage.url, wheel)
        own = Cache.open(open_own(environment, settings))
        Publisher(own).prepare()
        Publisher(own).publish_hook(file)
    return url_pin(own.storage.url, wheel)
