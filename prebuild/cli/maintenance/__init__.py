"""These commands look after a cache."""

from .artifacts import list_artifacts, revoke
from .copy import copy
from .gc import gc
from .keys import keygen
from .sign import sign
from .verify import verify

__all__ = ["copy", "gc", "keygen", "list_artifacts", "revoke", "sign", "verify"]
