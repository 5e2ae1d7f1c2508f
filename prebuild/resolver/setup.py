"""Whether anyone has set dsprebuild up for an environment. Until then, its jobs compile as they would without us."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..model.manifest import installed_folders, provider_of
from ..providers import PRIMARY
from ..settings import Settings
from ..store.choice import readable_stores
from ..store.store import holds_any, names_in

_DECIDING_SETTINGS = {"cache", "upstream", "on_miss", "trusted_keys"}


def is_set_up(settings: Settings, python_path: Iterable[str | Path], provider: str = PRIMARY) -> bool:
    """The provider's ops for any torch count, so that a job still stops on a miss after an upgrade."""
    if settings.origins.keys() & _DECIDING_SETTINGS or has_op_wheels(python_path, provider):
        return True
    stored = [store.folder(key) for store in readable_stores(settings) for key in store.environments()]
    if any(_has_ops(folder) for folder in stored if provider_of(folder.name) == provider):
        return True
    from ..cache import layout  # A node that has ops never needs it.

    published = [key for top in layout.in_every_root(layout.MANIFESTS) for key in names_in(Path(settings.cache, top))]
    return provider in map(provider_of, published)


def has_op_wheels(python_path: Iterable[str | Path], provider: str = PRIMARY) -> bool:
    return any(_has_ops(Path(site, folder)) for site in python_path if site for folder in installed_folders(provider))


def _has_ops(folder: Path) -> bool:
    return any(holds_any(folder / op) for op in names_in(folder))
