"""The task prolog runs as the job's owner before every task. Slurm obeys the lines that it prints."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from shutil import which
from typing import NamedTuple

from ..cache.locks import best_effort_lock
from ..errors import CorruptError, DsprebuildError, MissError, UsageError
from ..load.store import readable_stores
from ..lookups import Lookup, built_ops, fetch_ops, fixes_for, usual_ops
from ..messages import say
from ..model.selection import OpRequest
from ..node.finding import find_environment
from ..providers.catalog import choose_ops, require_support, required_providers
from ..resolver.resolver import Resolver, open_resolver
from ..resolver.stores import WritableStore, writable_store
from ..settings import is_disabled_by_variable, load_settings, variable_name
from .staging import asking_cache, last_staged, run_limited, stage, with_short_timeout

# This variable names the store that our exports point to. Tasks inherit those of the batch script's node.
_MARK = "DSPREBUILD_EXPORTED_FOR"
_STORE = variable_name("store")
_EXPORT = "\0"  # This starts the child's export lines, and no message can imitate it.
_FRESH_SECONDS = 600  # how long a node goes without asking for revocations


class Task(NamedTuple):
    python: str | None  # None for the first on the job's PATH
    ops: str | None  # None for all that were built
    must_hit: bool
    seconds: float


def run_task_prolog(task: Task, emit: Callable[[str], None]) -> bool:
    """Emit Slurm's `export` and `print` lines, and return whether the job may go on."""

    def tell(line: str) -> None:
        emit(f"export {line[1:]}" if line.startswith(_EXPORT) else f"print dsprebuild: {line}")

    if is_disabled_by_variable():
        return True
    succeeded = run_limited(partial(_prepare, task), task.seconds, tell)
    if succeeded is None:
        tell(f"Staging stopped at the limit of {task.seconds:g} s. The job fetches what it lacks.")
    return succeeded is not False or not task.must_hit


def _prepare(task: Task) -> bool:
    """Stage the job's ops, and return whether the job may go on."""
    try:
        environment = find_environment(task.python or which("python") or which("python3") or sys.executable)
    except UsageError:
        return True  # The job's Python has nothing that loads ops.
    _forget_inherited(os.environ)
    settings = load_settings(environment.prefix, environment.path)
    if settings.disable:
        return True
    # A job that can compile gets over a miss.
    task = task._replace(must_hit=task.must_hit and settings.on_miss == "error")
    if not required_providers(environment):  # The site's list of ops is for jobs that have DeepSpeed.
        task = task._replace(ops=None, must_hit=False)
    resolver = open_resolver(environment, settings if task.must_hit else with_short_timeout(settings))
    accelerator = environment.chosen_accelerator or resolver.node.likely_accelerator
    try:
        require_support(environment, accelerator)
    except UsageError:
        return True  # The hook leaves such a job alone too.
    try:
        _stage_job(task, resolver, accelerator)
    except DsprebuildError as error:
        say(str(error))
        return not task.must_hit
    return True


def _stage_job(task: Task, resolver: Resolver, accelerator: str) -> None:
    choice = choose_ops(resolver.environment, accelerator, task.ops) if task.ops else None
    named = choice.names if choice and not choice.is_everything else ()  # `all` means all that were built.

    def is_warm() -> bool:
        ops = named or last_staged(resolver.node, readable_stores(resolver.settings), accelerator)
        held = (_holds(resolver, resolver.request_for(op, accelerator)) for op in ops)
        return bool(ops) and (all(held) if named or task.must_hit else any(held))

    try:
        store = writable_store(resolver.settings)
    except DsprebuildError:
        if is_warm():
            return
        raise
    for name, value in _exports(store.root, os.environ, has_store=bool(resolver.settings.store)).items():
        say(f"{_EXPORT}{name}={value}")
    has_cache = "cache" in resolver.settings.origins or resolver.cache.exists()  # Ops from pip need none.
    if is_warm() and (resolver.local_ops.were_checked_within(_FRESH_SECONDS) or not has_cache):
        return
    with best_effort_lock(store.make_folder() / ".staging.lock", wait=task.seconds):
        if is_warm() and not resolver.local_ops.were_checked_within(_FRESH_SECONDS):
            _refresh(resolver, store, accelerator, named)
        lookups = [] if is_warm() else _fetch(resolver, store, accelerator, named, task.must_hit)
    _say_faults(lookups)
    if task.must_hit and (misses := [lookup for lookup in lookups if not lookup.artifact]):
        raise MissError("\n".join([*map(_why_missing, misses), *fixes_for(misses)]))


def _why_missing(miss: Lookup) -> str:
    if miss.fault:
        return f"{miss.op} could not be staged."
    return f"No prebuilt {miss.op} fits this node ({miss.hardware}): {miss.reason}."


def _say_faults(lookups: list[Lookup]) -> None:
    for message in dict.fromkeys(lookup.reason for lookup in lookups if lookup.fault):
        say(message)


def _holds(resolver: Resolver, request: OpRequest) -> bool:
    with suppress(CorruptError):  # An installed wheel is damaged. Fetching reports that for this op.
        return bool(resolver.local(request))
    return False


def _refresh(resolver: Resolver, store: WritableStore, accelerator: str, named: tuple[str, ...]) -> None:
    """The job has its ops, so a cache that fails now must neither stop it nor hold it up for long."""
    quick = open_resolver(resolver.environment, with_short_timeout(resolver.settings))
    try:
        _say_faults(_fetch(quick, store, accelerator, named, must_hit=False))
    except DsprebuildError as error:
        say(f"Keeping this node's ops. {error}")


def _fetch(
    resolver: Resolver, store: WritableStore, accelerator: str, named: tuple[str, ...], must_hit: bool
) -> list[Lookup]:
    with asking_cache(resolver, store, insist=must_hit):
        if named:
            return fetch_ops(resolver, accelerator, named)
        if must_hit or built_ops(resolver, accelerator):
            return stage(resolver, store, accelerator, usual_ops(resolver, accelerator))
        return []


def _offered(root: Path) -> dict[str, str]:
    return {"TRITON_CACHE_DIR": str(root / "triton"), _STORE: str(root)}


def _exports(root: Path, variables: Mapping[str, str], *, has_store: bool) -> dict[str, str]:
    """Return the variables to export, leaving out those that the job has set for itself."""
    wanted = {name: value for name, value in _offered(root).items() if not variables.get(name)}
    if has_store:
        wanted.pop(_STORE, None)
    return wanted and {**wanted, _MARK: str(root)}


def _forget_inherited(variables: MutableMapping[str, str]) -> None:
    """Remove what another node's task prolog exported, because each node chooses its own folders."""
    if root := variables.pop(_MARK, None):
        for name, value in _offered(Path(root)).items():
            if variables.get(name) == value:
                del variables[name]
