"""Checks of the places that jobs write to: the store, torch's JIT folder, Triton's cache and the audit log."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from ...backports import is_relative_to
from ...load.store import store_candidates, why_unusable
from ...settings import Settings
from .finding import Finding, Level

_NETWORK = re.compile(
    r"nfs\d?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|afs|9p|fuse\.(sshfs|glusterfs|s3fs|gcsfuse)"
)
_STALE_SECONDS = 1800


def network_filesystem(path: Path, mounts: str) -> str | None:
    """Return the kind of network filesystem that holds `path`, by a table like /proc/mounts."""
    holder, kind = "", ""
    for line in mounts.splitlines():
        _, escaped, its_kind, *_ = line.split()
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
        if is_relative_to(path, Path(point)) and len(point) >= len(holder):
            holder, kind = point, its_kind
    return kind if _NETWORK.fullmatch(kind) else None


def _on_network(path: Path) -> str | None:
    return network_filesystem(Path(os.path.realpath(path)), Path("/proc/mounts").read_text(errors="replace"))


def _why_unfit(root: Path, is_chosen: bool) -> str | None:
    """Return why `writable_store` would refuse this folder, without making it."""
    if os.path.lexists(root):
        return why_unusable(root, is_chosen=is_chosen)
    if os.statvfs(_nearest(root)).f_flag & os.ST_NOEXEC:
        return "is on a filesystem mounted noexec"
    return None if _is_writable(root) else "cannot be made"


def _nearest(path: Path) -> Path:
    """Return the path if it exists, or else the nearest folder above it that does."""
    return next(filter(os.path.exists, [path, *path.absolute().parents]))


def _is_writable(path: Path) -> bool:
    nearest = _nearest(path)
    return os.access(nearest, os.W_OK) and (nearest == path or nearest.is_dir())


def check_store(settings: Settings) -> Iterator[Finding]:
    fix = "Set DSPREBUILD_STORE to a node-local folder that only you can write and that allows execution."
    reasons = {root: _why_unfit(root, bool(settings.store)) for root in store_candidates(settings)}
    root = next((root for root, reason in reasons.items() if not reason), None)
    if root is None:
        yield Finding("store", Level.PROBLEM, "; ".join(f"{root} {why}" for root, why in reasons.items()), fix)
    elif kind := _on_network(root):
        text = f"{root} is on {kind}, so nodes share it and may take a slower build that another one fetched"
        yield Finding("store", Level.WARNING, text, f"{fix} Or put {{node}} into its path.")
    elif root.exists() and root.stat().st_mode & 0o020:
        text = f"{root} can be written by its whole group, who can thus run code in your jobs"
        yield Finding("store", Level.WARNING, text, f"chmod g-w {shlex.quote(str(root))}")
    else:
        yield Finding("store", Level.OK, str(root))
    if os.path.lexists(settings.site_store) and (reason := why_unusable(settings.site_store, is_chosen=True)):
        text = f"the site store {settings.site_store} {reason}, so it is ignored"
        yield Finding("store", Level.WARNING, text, "Make it root's alone, on a filesystem that allows execution.")


def check_jit_locks() -> Iterator[Finding]:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions")
    locks = [*folder.glob("*/lock"), *folder.glob("*/*/lock")]
    if stale := [str(lock) for lock in locks if lock.lstat().st_mtime < time.time() - _STALE_SECONDS]:
        text = f"a killed job left a lock in {folder}. Prebuilt ops ignore it, but a JIT build would hang"
        yield Finding("JIT locks", Level.WARNING, text, shlex.join(["rm", *stale]))
    else:
        yield Finding("JIT locks", Level.OK, f"none is stale in {folder}")


def check_triton() -> Iterator[Finding]:
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton"))
    fix = "Set TRITON_CACHE_DIR to a node-local folder of your own."
    if not _is_writable(folder):
        yield Finding("Triton", Level.WARNING, f"its cache {folder} cannot be written", fix)
    elif kind := _on_network(folder):
        text = f"its cache {folder} is on {kind}, which can hang a job as it exits"
        yield Finding("Triton", Level.WARNING, text, fix)
    else:
        yield Finding("Triton", Level.OK, f"its cache {folder} is local")


def check_audit_log(settings: Settings) -> Iterator[Finding]:
    if settings.audit_log and not _is_writable(settings.audit_log):
        text = f"{settings.audit_log} cannot be written, so loads go unrecorded"
        yield Finding("audit log", Level.WARNING, text, "Set audit_log to a file that jobs may append to.")
