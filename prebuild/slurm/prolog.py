"""The prolog runs as root before a job starts on a node.

Its only inputs are its arguments and the site's file. It reads environments as files and runs none of their
code, and it takes no setting from a variable, from a job or from an environment's own configuration.
"""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..accelerators import ACCELERATORS
from ..errors import DsprebuildError, ForbiddenError, UnreachableError, UsageError
from ..load.store import why_unusable
from ..lookups import usual_ops
from ..messages import say
from ..node.finding import environment_at
from ..resolver.resolver import Resolver, open_resolver
from ..resolver.stores import WritableStore
from ..settings import Settings, merge_settings
from ..settings.values import node_name
from ..text import count
from .staging import Tell, asking_cache, run_limited, stage, with_short_timeout

_LOG_BYTES = 2**20
_MOST_LINKS = 40  # as in the kernel


def run_prolog(prefixes: Sequence[Path], config: Path, seconds: float, tell: Tell) -> None:
    """Stage the site's ops. Whatever goes wrong is passed to `tell`, and is never raised."""
    try:
        if run_limited(partial(_stage_site, prefixes, config), seconds, tell) is None:
            tell(f"Stopped at the limit of {seconds:g} s. The job fetches what it lacks.")
    except OSError as error:
        tell(f"Cannot start: {error.strerror}.")


def site_settings(config: Path) -> Settings:
    settings = merge_settings({}, {}, [config] if os.path.lexists(config) else [])
    if "cache" not in settings.origins:
        raise UsageError(f"{config} names no cache.", fix=f"Run `dsprebuild init --file {config} --cache LOCATION`.")
    return settings


def log_line(file: Path, message: str) -> None:
    """The log is kept to two files of 1 MiB. A log that can't be written stops nothing."""
    when, job = time.strftime("%Y-%m-%dT%H:%M:%S%z"), os.environ.get("SLURM_JOB_ID", "-")
    with suppress(OSError):
        if file.lstat().st_size > _LOG_BYTES and _is_ours(file) and _is_ours(older := Path(f"{file}.1")):
            file.replace(older)
    with suppress(OSError):
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(file, flags, 0o644), "w", encoding="utf-8", errors="replace") as log:
            log.write(f"{when} {node_name()} job {job}: {message}\n")


def _is_ours(log: Path) -> bool:
    """Tell whether we began this log, or may. The site may have named one of its own, which we never rotate away."""
    if not os.path.lexists(log):
        return True
    with open(os.open(log, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as stream:
        return bool(re.match(rb"\S+ \S+ job \S+: ", stream.read(1000) or b""))


def _stage_site(prefixes: Sequence[Path], config: Path) -> bool:
    os.umask(0o022)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # The store is for every job on the node.
    settings = with_short_timeout(site_settings(config))
    if not prefixes:
        raise UsageError("No environment is listed.", fix="Name the site's with --env.")
    store = _site_store(settings.site_store)
    for prefix in prefixes:
        try:
            resolver = open_resolver(environment_at(prefix), settings, store=store)
            with asking_cache(resolver, store):
                _stage_environment(resolver, store)
        except UnreachableError:
            raise
        except (DsprebuildError, OSError) as error:
            say(f"{prefix}: {error}")
    return True


def _site_store(root: Path) -> WritableStore:
    """Make the site store one folder at a time, so that root makes nothing in a place that a user chose."""
    for folder in [*reversed(root.parents), root]:
        with suppress(FileExistsError):
            folder.mkdir()
        if place := first_open(folder, is_passage=True):
            raise ForbiddenError(
                f"A user other than root can change {place}, and so the site store {root}.",
                fix="Set site_store to a real folder that is root's alone, as are those above it.",
            )
    if problem := why_unusable(root, is_chosen=False):
        raise ForbiddenError(
            f"The site store {root} {problem}.", fix="Set site_store to a real folder that is root's alone."
        )
    return WritableStore(root, "site store")


def _stage_environment(resolver: Resolver, store: WritableStore) -> None:
    """Stage every accelerator that was built for, because a job on a GPU node may have asked for no GPU."""
    environment = resolver.environment
    known = {accelerator: resolver.known_ops(accelerator) for accelerator in ACCELERATORS}
    built = {resolver.request_for(op, accelerator).accelerator for accelerator, ops in known.items() for op in ops}
    if (likely := resolver.node.likely_accelerator) not in built:
        say(f"{environment.prefix}: {resolver.cache} has nothing for {environment} on the {likely} accelerator.")
    for accelerator in sorted(built, key=likely.__ne__):
        lookups = stage(resolver, store, accelerator, usual_ops(resolver, accelerator))
        misses = [lookup for lookup in lookups if not lookup.artifact]
        say(f"{environment.prefix}: {count(len(lookups) - len(misses), f'{accelerator} op')} ready.")
        for miss in misses:
            problem = miss.reason if miss.fault else f"no {miss.op} fits: {miss.reason}."
            say(f"{environment.prefix}: {problem}")


def open_to_others(paths: Iterable[Path]) -> list[Path]:
    """Return the topmost files, links and folders on the way to `paths` that someone other than root can change."""
    return sorted({found for path in paths if (found := first_open(path))})


def first_open(path: Path, *, is_passage: bool = False) -> Path | None:
    """Return the first such place on the way to `path`. A sticky folder such as /tmp is safe only to pass through."""
    steps = [step for step in _steps(path.absolute()) if os.path.lexists(step)]
    return next((step for step in steps if _is_open(step, is_passage or step != steps[-1])), None)


def _steps(path: Path) -> Iterator[Path]:
    """Yield every folder and link that the kernel passes, in order."""
    here, names, links = Path(), list(path.parts), 0
    while names and links <= _MOST_LINKS:
        step = Path(os.path.normpath(here / names.pop(0)))
        yield step
        if os.path.islink(step):
            names[:0] = Path(os.readlink(step)).parts
            links += 1
        else:
            here = step


def _is_open(path: Path, is_passage: bool) -> bool:
    status = path.lstat()
    is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    writers = 0 if stat.S_ISLNK(status.st_mode) or (is_sticky and is_passage) else 0o022 if status.st_gid else 0o002
    return status.st_uid != 0 or bool(status.st_mode & writers)
