"""Whether anyone has set dsprebuild up for an environment. Until then, no miss stops its jobs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from ..model.manifest import installed_folders
from ..providers import PRIMARY
from ..resolver.stores import readable_stores
from ..settings import Settings
from .store import holds_any, names_in

_DECIDING_SETTINGS = {"cache", "upstream", "on_miss"}


def is_set_up(settings: Settings, python_path: Iterable[str | Path], provider: str = PRIMARY) -> bool:
    """Wheels for any torch count, so that a job still stops on a miss after an upgrade."""
    has_own_keys = bool(settings.trusted_keys) and not settings.inherits_keys
    return bool(settings.origins.keys() & _DECIDING_SETTINGS) or has_own_keys or has_op_wheels(python_path, provider)


def keys_with_ops(settings: Settings) -> Iterator[str]:
    """Yield the keys that have ops in a store or in the default cache. Any environment may have put those there."""
    for store in readable_stores(settings):
        yield from (key for key in store.stacks() if _has_ops(store.folder(key)))
    from ..cache import layout  # A node that has ops never needs it.

    for top in layout.in_every_root(layout.MANIFESTS):
        yield from names_in(Path(settings.cache, top))


def has_op_wheels(python_path: Iterable[str | Path], provider: str = PRIMARY) -> bool:
    return any(_has_ops(Path(site, folder)) for site in python_path if site for folder in installed_folders(provider))


def _has_ops(folder: Path) -> bool:
    return any(holds_any(folder / op) for op in names_in(folder))
