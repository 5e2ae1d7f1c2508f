"""Name every path in a cache. docs/cache-format.md describes what each file holds.

Each format has its wheels, manifests and indexes under a root of its own. An environment's key and a wheel's name
tell which root is theirs. The marker, the pages, dsprebuild's own wheels and work in progress are shared.
"""

from __future__ import annotations

import re

from .. import formats
from ..backports import removesuffix
from ..model import HOOK_PROJECT
from ..model.manifest import Artifact
from ..model.wheel import Record, Wheel

MARKER = "dsprebuild.json"
NAME_PATTERN = r"\w[\w.-]*"  # of an environment's or an op's folder
_KEY_PREFIXES = "|".join(each.key_prefix for each in formats.FORMATS if each.key_prefix)
KEY_PATTERN = rf"(({_KEY_PREFIXES})[a-z0-9]+-)?cp\w+-torch[\w.]+-[0-9a-f]{{12}}"  # of a stack's key

ROOTS = tuple(sorted(each.cache_root for each in formats.FORMATS))
ROOT_PATTERN = f"(?:{'|'.join(ROOTS)})"

# These files are published once, and never change.
WHEELS = "wheels/"
MANIFESTS = "manifests/"
HOOKS = "hook/"
REVOKED_SUFFIX = ".revoked.json"
METADATA_SUFFIX = ".metadata"
WHEEL_PATTERN = rf"{ROOT_PATTERN}{WHEELS}[0-9a-f]{{16}}/{formats.WHEEL_PATTERN}"

# These files are derived from the published ones.
INDEXES = "index/"
PAGES = "simple/"
STACKS_INDEX = "index/environments.json"
HOOK_INDEX = "index/hook.json"
HOOK_INDEXES = (HOOK_INDEX, f"{PAGES}{HOOK_PROJECT}/index.html")
PAGE_PATTERN = r"dsprebuild[0-9]?(?:-[a-z0-9]+)*|t[0-9a-f]{12}/[a-z0-9-]+"  # of a page's name

# These folders hold work in progress.
PENDING = "pending/"
BUILDS = "builds/"

# A server notes here which artifacts it sends.
NOTES = "used/"
NOTE_PATTERN = rf"{NOTES}[0-9a-f]{{20}}\.json"
SECONDS_BETWEEN_NOTES = 24 * 3600


def root_of(stack: str) -> str:
    return formats.format_of_key(stack).cache_root


def in_every_root(path: str) -> list[str]:
    """Return the paths that one of the names above has in each format."""
    return [root + path for root in ROOTS]


def format_at(path: str) -> int:
    """Return the format that a record has at this path."""
    return formats.format_of_path(path).number


def wheel_folder(file: Wheel) -> str:
    """A wheel lies under its digest, so two publishers can never disagree about the bytes at a path."""
    root = formats.format_of_wheel(file.filename).cache_root
    return f"{root}{WHEELS}{file.content.sha256[:16]}/"


def wheel(file: Wheel) -> str:
    return wheel_folder(file) + file.filename


def wheel_metadata(file: Wheel) -> str:
    return wheel(file) + METADATA_SUFFIX


def manifests(stack: str, *op: str) -> str:
    """Return the folder of an environment, or of one of its ops."""
    return root_of(stack) + MANIFESTS + "".join(f"{name}/" for name in (stack, *op))


def manifest(artifact: Artifact) -> str:
    return f"{manifests(artifact.stack.key, artifact.op)}{artifact.id}.json"


def revocation(artifact: Artifact) -> str:
    return removesuffix(manifest(artifact), ".json") + REVOKED_SUFFIX


def revoked_by(revocation: str) -> str:
    """Return the path of the manifest that a revocation withdraws."""
    return removesuffix(revocation, REVOKED_SUFFIX) + ".json"


def place_of(path: str) -> tuple[str, str]:
    """Return the environment and the op in the path of a manifest or a revocation."""
    stack, _, rest = path.partition(MANIFESTS)[2].partition("/")
    return stack, rest.partition("/")[0]


def id_of(path: str) -> str:
    """Return the artifact's id in the path of a manifest or a revocation."""
    return path.rpartition("/")[2].partition(".")[0]


def owner_of(wheel_path: str) -> str:
    """Return the artifact's id in the path of an op's wheel, or the version in that of dsprebuild's own."""
    filename = wheel_path.rpartition("/")[2]
    return formats.format_of_path(wheel_path).id_in_version(filename.split("-")[1])


def page_of(wheel_path: str) -> str:
    """Return the name of the page that lists a wheel. Each stack has a folder for the pages of its packages."""
    filename = wheel_path.rpartition("/")[2]
    project, package = filename.partition("-")[0].replace("_", "-"), re.fullmatch(formats.PACKAGE_PATTERN, filename)
    return f"{package[1]}/{project}" if package else project


def is_document(path: str) -> bool:
    """Tell our documents from what file servers and copying tools leave beside them, which starts with a dot."""
    return path.endswith(".json") and "/." not in path


def indexes_of(record: Record) -> list[str]:
    """Return the derived files that change when this artifact comes or goes."""
    stack, op = record.artifact.stack.key, record.artifact.op
    lists = [ops_index(stack), stacks_index(stack)]
    return [op_index(stack, op), page(page_of(record.wheel.filename)), *lists]


def hook(file: Wheel) -> str:
    return f"{HOOKS}{file.version}.json"


def stacks_index(stack: str) -> str:
    """Return the list that names this environment."""
    return root_of(stack) + STACKS_INDEX


def ops_index(stack: str) -> str:
    return f"{root_of(stack)}{INDEXES}{stack}/ops.json"


def op_index(stack: str, op: str) -> str:
    return f"{root_of(stack)}{INDEXES}{stack}/ops/{op}.json"


def place_of_index(path: str) -> tuple[str, str] | None:
    """Return the environment and the op, if this is the path of an op's index."""
    found = re.fullmatch(rf"{ROOT_PATTERN}{INDEXES}({NAME_PATTERN})/ops/({NAME_PATTERN})\.json", path)
    return (found[1], found[2]) if found else None


def page(name: str) -> str:
    return f"{PAGES}{name}/index.html"


def pending(name: str) -> str:
    """Return the path of the mark of a process that is changing the cache."""
    return f"{PENDING}{name}.json"
