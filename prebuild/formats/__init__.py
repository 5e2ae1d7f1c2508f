"""The table of stored formats. Each row names the places and functions of one module here, which is never edited
once it is released. Other packages go by the rows, and take what all formats share from this module.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from functools import lru_cache

from ..backports import removeprefix
from ..lazy import NamedTuple
from . import v1, v2, v3
from .v1 import CONTENT_FIELDS as CONTENT_FIELDS
from .v1 import FILE_PATTERN as FILE_PATTERN
from .v1 import MANIFEST_FILE as MANIFEST_FILE
from .v1 import MANYLINUX as MANYLINUX
from .v1 import OP_PATTERN as OP_PATTERN
from .v1 import PROVENANCE_FIELDS as PROVENANCE_FIELDS
from .v1 import SHA256_PATTERN as SHA256_PATTERN
from .v1 import Document as Document
from .v1 import arch_name as arch_name
from .v1 import artifact_id as artifact_id
from .v1 import canonical as canonical
from .v1 import fields_of as fields_of
from .v1 import fingerprint as fingerprint
from .v1 import is_within as is_within
from .v1 import key_id as key_id
from .v1 import split_arch as split_arch
from .v2 import PROVIDER_PATTERN as PROVIDER_PATTERN
from .v3 import BLANK_ID as BLANK_ID
from .v3 import PACKAGE_PATTERN as PACKAGE_PATTERN

DEEPSPEED = "deepspeed"  # the one provider of format 1


class Format(NamedTuple):
    """Where one format keeps its artifacts, and how it names them. A `Document` below is a stored manifest."""

    number: int
    holds: Callable[[str, str], bool]  # whether it takes a provider's artifacts for a machine
    cache_root: str
    store_folder: str
    installed_folder: Callable[[str], str]  # a provider's, in site-packages
    key_prefix: str  # If there is one, the key goes on with the provider, a hyphen, and what all providers share.
    key: Callable[[Document], str]  # of a stored stack
    stack_fields: tuple[str, ...]
    version_field: str  # where a provenance stores the version of the provider's package
    main_file: Callable[[str, str], str]  # of a provider's op: the file that a load reads and a revocation bars
    signed_bytes: Callable[[Document], bytes]
    project: Callable[[Document], str]
    wheel_pattern: str
    wheel_filename: Callable[[Document, str], str]  # Like the next, it also takes the artifact's id.
    folder_in_wheel: Callable[[Document, str], str]
    marker_in_wheel: Callable[[str], str]
    id_in_version: Callable[[str], str]  # the artifact's id in its wheel's version


FIRST = Format(
    number=v1.FORMAT,
    holds=lambda provider, machine: (provider, machine) == (DEEPSPEED, "x86_64"),
    cache_root="",
    store_folder=v1.STORE_FOLDER,
    installed_folder=lambda provider: v1.INSTALLED_FOLDER,
    key_prefix="",
    key=v1.environment_key,
    stack_fields=v1.ENVIRONMENT_FIELDS,
    version_field="deepspeed",
    main_file=lambda provider, op: v1.binary_name(op),
    signed_bytes=v1.signed_bytes,
    project=v1.project_name,
    wheel_pattern=v1.WHEEL_PATTERN,
    wheel_filename=v1.wheel_filename,
    folder_in_wheel=lambda manifest, name: v1.folder_in_wheel(manifest["identity"]["op"], name),
    marker_in_wheel=v1.marker_in_wheel,
    id_in_version=lambda version: removeprefix(version, v1.project_version("")),
)
SECOND = FIRST._replace(
    number=v2.FORMAT,
    holds=lambda provider, machine: not FIRST.holds(provider, machine),
    cache_root=v2.CACHE_FOLDER,
    store_folder=v2.STORE_FOLDER,
    installed_folder=lambda provider: f"{v2.INSTALLED_FOLDER}/{provider}",
    key_prefix=v2.KEY_PREFIX,
    key=v2.environment_key,
    stack_fields=v2.ENVIRONMENT_FIELDS,
    version_field="version",
    signed_bytes=v2.signed_bytes,
    project=v2.project_name,
    wheel_pattern=f"(?={v2.PROJECT_PREFIX}_){v1.WHEEL_PATTERN}",
    wheel_filename=v2.wheel_filename,
    folder_in_wheel=v2.folder_in_wheel,
    marker_in_wheel=v2.marker_in_wheel,
)
THIRD = SECOND._replace(
    number=v3.FORMAT,
    holds=lambda provider, machine: provider in v3.MAIN_FILES,
    cache_root=v3.CACHE_FOLDER,
    store_folder=v3.STORE_FOLDER,
    installed_folder=lambda provider: f"{v3.INSTALLED_FOLDER}/{provider}",
    key_prefix=v3.KEY_PREFIX,
    key=v3.environment_key,
    main_file=lambda provider, op: v3.MAIN_FILES[provider],
    signed_bytes=v3.signed_bytes,
    project=v3.project_name,
    wheel_pattern=f"(?={v3.PROJECT_PREFIX}_){v1.WHEEL_PATTERN}|{v3.PACKAGE_PATTERN}",
    wheel_filename=v3.wheel_filename,
    folder_in_wheel=v3.folder_in_wheel,
    marker_in_wheel=v3.marker_in_wheel,
    id_in_version=lambda version: version.rpartition("h")[2],
)
FORMATS = (THIRD, SECOND, FIRST)  # The newest comes first, and each lookup takes the first row that fits.

WHEEL_PATTERN = "(?:" + "|".join(each.wheel_pattern for each in FORMATS) + ")"


def id_of_canonical(manifest: bytes, signatures: bytes) -> str:
    """Return the `artifact_id` of a manifest and signatures that are canonical JSON already, without parsing them."""
    return hashlib.sha256(b"[%b,%b]" % (manifest, signatures)).hexdigest()[:20]


@lru_cache(maxsize=256)
def format_for(provider: str, machine: str) -> Format:
    return next(each for each in FORMATS if each.holds(provider, machine))


def format_of_key(key: str) -> Format:
    """Return the format of the artifacts that are kept under a stack's key."""
    return next(each for each in FORMATS if key.startswith(each.key_prefix))


def format_of_path(path: str) -> Format:
    """Return the format under whose root a path in a cache lies."""
    return next(each for each in FORMATS if path.startswith(each.cache_root))


def format_of_wheel(filename: str) -> Format:
    return next(each for each in FORMATS if each is FIRST or re.fullmatch(each.wheel_pattern, filename))


def provider_in_key(key: str) -> str:
    return key.split("-")[1] if format_of_key(key).key_prefix else DEEPSPEED


def stack_in_key(key: str) -> str:
    """Return the part of a key that all providers share."""
    return key.split("-", 2)[-1] if format_of_key(key).key_prefix else key
