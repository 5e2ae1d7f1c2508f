"""Format 2 holds every artifact that format 1 cannot: those of other providers, and those for other machines.

It differs from format 1 in its places, in a few fields, and in the names below. Like that format, it works on the
stored JSON, and it is released, so no edit may change a result. See docs/cache-format.md.
"""

from __future__ import annotations

import re

from . import v1
from .v1 import Document

FORMAT = 2
CACHE_FOLDER = "v2/"
STORE_FOLDER = "v2"
INSTALLED_FOLDER = "dsprebuild2_ops"
PROJECT_PREFIX = "dsprebuild2"
KEY_PREFIX = "v2-"  # No key of format 1 starts so, because those start with Python's ABI.

PROVIDER_PATTERN = r"[a-z][a-z0-9]{0,19}"
ENVIRONMENT_FIELDS = (*v1.ENVIRONMENT_FIELDS, "provider")


def environment_key(environment: Document) -> str:
    """Return the name of the folders for one provider's ops in one stack."""
    return f"{KEY_PREFIX}{environment['provider']}-{v1.environment_key(environment)}"


def stack_of(key: str) -> str:
    """Return the part of a key, of either format, that all providers share."""
    return key.split("-", 2)[-1] if key.startswith(KEY_PREFIX) else key


def signed_bytes(manifest: Document) -> bytes:
    return b"dsprebuild manifest 2\n" + v1.canonical(manifest)


def project_name(manifest: Document) -> str:
    """Return a name for one identity on one kind of hardware, because an environment holds one version of a name."""
    identity, needs = {name: manifest["identity"][name] for name in v1.IDENTITY_FIELDS}, manifest["requirements"]
    identity["environment"] = {name: identity["environment"][name] for name in ENVIRONMENT_FIELDS}
    labels = [f"sm{arch.replace('.', '')}" for arch in needs["cubins"][:4]]
    if level := needs["cpu_level"]:
        labels.append(level.rpartition("x86-64-")[2][:12])
    hardware = [needs["cubins"], needs["ptx"], needs["cpu_level"], manifest["provenance"]["mixed"]]
    name = "-".join([PROJECT_PREFIX, identity["op"], *labels, v1.fingerprint([identity, hardware], 8)])
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


def wheel_filename(manifest: Document, artifact_id: str) -> str:
    name = project_name(manifest).replace("-", "_")
    return "-".join([name, v1.project_version(artifact_id), *v1.wheel_tag(manifest)]) + ".whl"


def folder_in_wheel(manifest: Document, artifact_id: str) -> str:
    identity = manifest["identity"]
    return f"{INSTALLED_FOLDER}/{identity['environment']['provider']}/{identity['op']}/{artifact_id}"


def marker_in_wheel(artifact_id: str) -> str:
    """Return an empty file's name. pip removes a folder on uninstalling only if a package had a file directly in it."""
    return f"{INSTALLED_FOLDER}/.{artifact_id}"
