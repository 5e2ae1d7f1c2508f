"""Records Triton's GPU kernels and autotune results as packs, and serves them where Triton looks.

Every process that imports Triton imports this module and `patch`, so neither imports anything heavy.
"""

from __future__ import annotations

import time
from contextvars import ContextVar

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType

STARTED = time.time()  # A job's ranks import Triton at about the same time, and before any of them needs a kernel.

# The function of Triton's that this thread is in, and what makes its cache manager from a key.
running: ContextVar[tuple[CodeType, Callable[[str], object]] | None] = ContextVar("running", default=None)
