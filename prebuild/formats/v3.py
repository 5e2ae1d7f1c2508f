"""Format 3 holds the artifacts that are not one shared library, such as a pack of Triton's kernels.

It has the fields of format 2, and places and names of its own. Like the earlier formats it works on the stored JSON,
and once it is released, no edit may change a result. See docs/cache-format.md.
"""

from __future__ import annotations

from . import v1, v2
from .v1 import Document

FORMAT = 3
CACHE_FOLDER = "v3/"
STORE_FOLDER = "v3"
INSTALLED_FOLDER = "dsprebuild3_ops"
PROJECT_PREFIX = "dsprebuild3"
KEY_PREFIX = "v3-"

# Its providers, each with the file that every artifact of theirs has.
MAIN_FILES = {"kernels": "kernels.zip"}


def environment_key(environment: Document) -> str:
    return f"{KEY_PREFIX}{environment['provider']}-{v1.environment_key(environment)}"


def signed_bytes(manifest: Document) -> bytes:
    return b"dsprebuild manifest 3\n" + v1.canonical(manifest)


def project_name(manifest: Document) -> str:
    return v2.project_name(manifest).replace(v2.PROJECT_PREFIX, PROJECT_PREFIX, 1)


def wheel_filename(manifest: Document, artifact_id: str) -> str:
    name = project_name(manifest).replace("-", "_")
    return "-".join([name, v1.project_version(artifact_id), *v1.wheel_tag(manifest)]) + ".whl"


def folder_in_wheel(manifest: Document, artifact_id: str) -> str:
    identity = manifest["identity"]
    return f"{INSTALLED_FOLDER}/{identity['environment']['provider']}/{identity['op']}/{artifact_id}"


def marker_in_wheel(artifact_id: str) -> str:
    return f"{INSTALLED_FOLDER}/.{artifact_id}"
