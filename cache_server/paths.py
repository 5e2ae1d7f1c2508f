"""List the paths of a cache that the server knows. Any other is neither served nor written."""

import re
from enum import Enum
from functools import lru_cache

from dsprebuild.cache import layout

_LONGEST_NAME = 255  # what filesystems allow
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"  # never `..` or a dot-folder
_ARTIFACT = rf"{layout.ROOT_PATTERN}{layout.MANIFESTS}{_NAME}/{_NAME}/[0-9a-f]+"


class Kind(Enum):
    """Each kind of file has the pattern of its path as its value."""

    WHEEL = layout.WHEEL_PATTERN
    INDEX = rf"{layout.ROOT_PATTERN}{layout.INDEXES}({_NAME}/){{0,2}}{_NAME}\.json"
    PAGE = rf"{layout.PAGES}(?:{layout.PAGE_PATTERN})/index\.html"
    METADATA = rf"{layout.WHEEL_PATTERN}\.metadata"
    MARKER = re.escape(layout.MARKER)
    MANIFEST = rf"{_ARTIFACT}\.json"
    REVOCATION = _ARTIFACT + re.escape(layout.REVOKED_SUFFIX)
    HOOK = rf"{layout.HOOKS}[0-9][a-z0-9.+]*\.json"
    BUILD = rf"{layout.BUILDS}{_NAME}/{_NAME}\.json"  # how nodes agree on who builds a missing op

    @property
    def label(self) -> str:
        return self.name.lower()


_PATTERNS = [(kind, re.compile(kind.value)) for kind in Kind]


@lru_cache(maxsize=256)
def kind_of(path: str) -> Kind | None:
    if any(len(name) > _LONGEST_NAME for name in path.split("/")):
        return None
    return next((kind for kind, pattern in _PATTERNS if pattern.fullmatch(path)), None)
