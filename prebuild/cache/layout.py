"""Every path in a cache. docs/cache-format.md describes what each file holds."""

from ..model.manifest import Artifact
from ..model.wheel import Record, Wheel

MARKER = "dsprebuild.json"

# Published once, never changed.
WHEELS = "wheels/"
MANIFESTS = "manifests/"
HOOKS = "hook/"
REVOKED_SUFFIX = ".revoked.json"

# Derived from those.
INDEXES = "index/"
PAGES = "simple/"
ENVIRONMENTS_INDEX = "index/environments.json"
HOOK_INDEX = "index/hook.json"

# Work in progress.
PENDING = "pending/"
CLEANING = "pending/gc.json"
BUILDS = "builds/"


def wheel(file: Wheel) -> str:
    """Under its digest, so that two publishers can never disagree about a path's bytes."""
    return f"{WHEELS}{file.content.sha256[:16]}/{file.filename}"


def wheel_metadata(file: Wheel) -> str:
    return f"{wheel(file)}.metadata"


def manifests(environment: str, op: str) -> str:
    return f"{MANIFESTS}{environment}/{op}/"


def manifest(artifact: Artifact) -> str:
    return f"{manifests(artifact.environment.key, artifact.op)}{artifact.id}.json"


def revocation(artifact: Artifact) -> str:
    return manifest(artifact).removesuffix(".json") + REVOKED_SUFFIX


def revoked_by(revocation: str) -> str:
    """The path of the manifest that a revocation withdraws."""
    return revocation.removesuffix(REVOKED_SUFFIX) + ".json"


def is_document(path: str) -> bool:
    """Not what file servers and copying tools leave beside ours, which starts with a dot."""
    return path.endswith(".json") and "/." not in path


def indexes_of(record: Record) -> list[str]:
    """The derived files that change when this artifact comes or goes."""
    environment, op = record.artifact.environment.key, record.artifact.op
    return [op_index(environment, op), page(record.wheel.project), ops_index(environment), ENVIRONMENTS_INDEX]


def hook(file: Wheel) -> str:
    return f"{HOOKS}{file.version}.json"


def ops_index(environment: str) -> str:
    return f"{INDEXES}{environment}/ops.json"


def op_index(environment: str, op: str) -> str:
    return f"{INDEXES}{environment}/ops/{op}.json"


def page(project: str) -> str:
    return f"{PAGES}{project}/index.html"


def pending(name: str) -> str:
    """Marks the publishing of an artifact id, or of the hook's version, until it is indexed."""
    return f"{PENDING}{name}.json"
