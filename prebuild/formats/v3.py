"""Format 3 holds the artifacts that are not one shared library, such as Triton's kernels or a whole package.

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
MAIN_FILES = {"kernels": "kernels.zip", "package": "contents.json"}

# A package's wheel keeps its own name. The local version tells the stack, the number of archs and the id.
PACKAGE_PATTERN = r"[a-z0-9_]{1,64}-[0-9][a-z0-9.]{0,40}\+(t[0-9a-f]{12})\.[0-9]+\.h[0-9a-f]{20}(?:-[a-z0-9_]+){3}\.whl"
BLANK_ID = "0" * 20  # A package's id is a digest of the listing of its files, so that has this in the id's place.


def environment_key(environment: Document) -> str:
    return f"{KEY_PREFIX}{environment['provider']}-{v1.environment_key(environment)}"


def signed_bytes(manifest: Document) -> bytes:
    return b"dsprebuild manifest 3\n" + v1.canonical(manifest)


def project_name(manifest: Document) -> str:
    if _is_package(manifest):
        return str(manifest["identity"]["op"]).partition("_")[2].replace("_", "-")
    return v2.project_name(manifest).replace(v2.PROJECT_PREFIX, PROJECT_PREFIX, 1)


def wheel_filename(manifest: Document, artifact_id: str) -> str:
    return "-".join([_release(manifest, artifact_id), *v1.wheel_tag(manifest)]) + ".whl"


def folder_in_wheel(manifest: Document, artifact_id: str) -> str:
    if _is_package(manifest):
        return f"{_release(manifest, artifact_id)}.dist-info/dsprebuild"
    identity = manifest["identity"]
    return f"{INSTALLED_FOLDER}/{identity['environment']['provider']}/{identity['op']}/{artifact_id}"


def marker_in_wheel(artifact_id: str) -> str:
    return f"{INSTALLED_FOLDER}/.{artifact_id}"


def _release(manifest: Document, artifact_id: str) -> str:
    """Return the name and the version, as they start a wheel's name."""
    version = v1.project_version(artifact_id)
    if _is_package(manifest):
        stack, archs = v1.environment_key(manifest["identity"]["environment"]), manifest["requirements"]["cubins"]
        version = f"{manifest['provenance']['version']}+t{stack[-12:]}.{len(archs)}.h{artifact_id}"
    return f"{project_name(manifest).replace('-', '_')}-{version}"


def _is_package(manifest: Document) -> bool:
    return bool(manifest["identity"]["environment"]["provider"] == "package")
