"""Whether anyone has set dsprebuild up for an environment. Until then, its jobs compile as they would without us."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..cache import layout
from ..model.wheel import INSTALLED_FOLDER
from ..settings import Settings
from ..store.choice import readable_stores
from ..store.store import holds_any, names_in


def is_set_up(settings: Settings, python_path: Iterable[str | Path]) -> bool:
    """Ops for any torch count, so that a job still stops on a miss after an upgrade."""
    if settings.origins.keys() & {"cache", "on_miss", "trusted_keys"} or has_op_wheels(python_path):
        return True
    environments = [store.folder(key) for store in readable_stores(settings) for key in names_in(store.folder())]
    return any(map(_has_ops, environments)) or bool(names_in(Path(settings.cache, layout.MANIFESTS)))


def has_op_wheels(python_path: Iterable[str | Path]) -> bool:
    return any(_has_ops(Path(site, INSTALLED_FOLDER)) for site in python_path if site)


def _has_ops(folder: Path) -> bool:
    return any(holds_any(folder / op) for op in names_in(folder))
