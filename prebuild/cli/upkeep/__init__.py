"""The commands that look after a cache."""

from .artifacts import copy, list_artifacts, revoke
from .cleaning import gc
from .keys import keygen
from .verifying import verify

__all__ = ["copy", "gc", "keygen", "list_artifacts", "revoke", "verify"]
