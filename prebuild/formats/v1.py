"""Format 1, as release 0.1.0 wrote it: its fields, and every name that is computed from them.

This module is frozen. Caches, stores and wheels carry these names, and older nodes compute them for themselves,
so any change would lose what people have stored. It works on the stored JSON and imports nothing of ours, so that
no other edit can change a result. Whatever does not fit belongs in a new format: see docs/cache-format.md.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any, Dict

Document = Dict[str, Any]

FORMAT = 1
STORE_FOLDER = "v1"
INSTALLED_FOLDER = "dsprebuild_ops"
MANIFEST_FILE = "manifest.json"

ENVIRONMENT_FIELDS = ("python", "machine", "torch", "cuda", "cxx11_abi", "torch_build")  # hashed in this order
IDENTITY_FIELDS = ("op", "accelerator", "builder", "environment", "inputs")
PROVENANCE_FIELDS = ("deepspeed", "recipe", "compiler", "nvcc", "flags", "checks", "mixed", "generation")
CONTENT_FIELDS = ("sha256", "size")

CPU_LEVELS = {1: "x86-64", 2: "x86-64-v2", 3: "x86-64-v3", 4: "x86-64-v4"}

OP_PATTERN = r"[a-z][a-z0-9_]{0,63}"
FILE_PATTERN = r"\w[\w.+-]{0,199}"
SHA256_PATTERN = r"[0-9a-f]{64}"
WHEEL_PATTERN = r"dsprebuild[a-z0-9_]{0,120}-[0-9][a-z0-9.]{0,30}\+[a-z0-9.]{1,40}(-[a-z0-9_]{1,30}){3}\.whl"

# The newest symbol versions that each manylinux tag allows. A wheel gets the first tag that it fits.
MANYLINUX: dict[str, dict[str, tuple[int, ...]]] = {
    "2_17": {"GLIBC": (2, 17), "GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7), "GCC": (4, 8, 0)},
    "2_24": {"GLIBC": (2, 24), "GLIBCXX": (3, 4, 22), "CXXABI": (1, 3, 10), "GCC": (4, 8, 0)},
    "2_28": {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    "2_31": {"GLIBC": (2, 31), "GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    "2_34": {"GLIBC": (2, 34), "GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    "2_35": {"GLIBC": (2, 35), "GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)},
    "2_39": {"GLIBC": (2, 39), "GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}


def canonical(value: object) -> bytes:
    """Return the one spelling of a value, which is what gets hashed and signed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def fingerprint(value: object, length: int = 20) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()[:length]


def fields_of(value: object, names: tuple[str, ...]) -> Document:
    """Return just these attributes of a value, so that one that is added to its class is not stored."""
    return {name: getattr(value, name) for name in names}


def environment_key(environment: Document) -> str:
    """Return the name of an environment's folders, in a cache and in a store."""
    label = re.sub(r"[^A-Za-z0-9.]+", "_", environment["torch"])[:40]
    digest = fingerprint([environment[name] for name in ENVIRONMENT_FIELDS], 12)
    return f"{environment['python']}-torch{label}-{digest}"


def artifact_id(manifest: Document, signatures: Document) -> str:
    return fingerprint([manifest, signatures])


def signed_bytes(manifest: Document) -> bytes:
    return b"dsprebuild manifest 1\n" + canonical(manifest)


def key_id(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()[:16]


def arch_name(major: int, minor: int, suffix: str) -> str:
    return f"{major}.{minor}{suffix}"


def split_arch(name: str) -> tuple[int, int, str]:
    """Split a stored arch such as `9.0a` into its two numbers and its suffix."""
    if not (found := re.fullmatch(r"([1-9][0-9]?)\.([0-9])([a-z]?)", name)):
        raise ValueError(f"{name[:60]!r} is not a GPU arch")
    return int(found[1]), int(found[2]), found[3]


def project_name(manifest: Document) -> str:
    """Return a name for one identity on one kind of hardware, because an environment holds one version of a name."""
    identity, needs = {name: manifest["identity"][name] for name in IDENTITY_FIELDS}, manifest["requirements"]
    identity["environment"] = {name: identity["environment"][name] for name in ENVIRONMENT_FIELDS}
    labels = [f"sm{arch.replace('.', '')}" for arch in needs["cubins"][:6]]
    if level := needs["cpu_level"]:
        labels.append("v1" if level == "x86-64" else level.rpartition("-")[2])
    digest = fingerprint([identity, _hardware(needs), manifest["provenance"]["mixed"]], 8)
    return re.sub(r"[-_]+", "-", "-".join(["dsprebuild", identity["op"], *labels, digest]))


def _hardware(needs: Document) -> str:
    archs = sorted({*needs["cubins"], *needs["ptx"]}, key=split_arch)
    gpus = ";".join(f"{arch}+PTX" if arch in needs["ptx"] else arch for arch in archs)
    return ", ".join(filter(None, [gpus and f"GPU {gpus}", needs["cpu_level"]])) or "any hardware"


def project_version(artifact_id: str) -> str:
    """Return a local version, which no public index may hold. The `h` keeps leading zeros from being dropped."""
    return f"1+h{artifact_id}"


def wheel_tag(manifest: Document) -> tuple[str, str, str]:
    environment, symbols = manifest["identity"]["environment"], manifest["requirements"]["symbols"]
    versions = {family: tuple(map(int, filter(None, text.split(".")))) for family, text in symbols.items()}
    platform = next((f"manylinux_{tag}" for tag in MANYLINUX if is_within(versions, tag)), "linux")
    return environment["python"].rstrip("dt"), environment["python"], f"{platform}_{environment['machine']}"


def is_within(versions: dict[str, tuple[int, ...]], tag: str) -> bool:
    """Tell whether a manylinux tag allows these symbol versions."""
    return all(version <= MANYLINUX[tag].get(family, ()) for family, version in versions.items())


def wheel_filename(manifest: Document, artifact_id: str) -> str:
    name = project_name(manifest).replace("-", "_")
    return "-".join([name, project_version(artifact_id), *wheel_tag(manifest)]) + ".whl"


def binary_name(op: str) -> str:
    return f"{op}.so"


def folder_in_wheel(op: str, artifact_id: str) -> str:
    return f"{INSTALLED_FOLDER}/{op}/{artifact_id}"


def marker_in_wheel(artifact_id: str) -> str:
    """Return an empty file's name. pip removes a folder on uninstalling only if a package had a file directly in it."""
    return f"{INSTALLED_FOLDER}/.{artifact_id}"
