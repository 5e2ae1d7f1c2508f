"""Answers torch.compile's search for a C++ compiler, once that has failed in a running job."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from ...node.compiler import compiler_in
from ...settings import load_settings


def lend_compiler() -> str | None:
    """Return the compiler that `fix` has put into this environment, if it has, and if the hook is on."""
    prefix, abi = Path(sys.prefix), f"cp3{sys.version_info[1]}{sys.abiflags}"
    if not (compiler := compiler_in(prefix, abi)).exists() or load_settings(prefix).disable:
        return None
    config = sys.modules["torch._inductor.config"]
    # torch runs openssl to name its precompiled header, and a node that has no compiler may lack that too.
    if getattr(config, "cpp_cache_precompile_headers", False) and not shutil.which("openssl"):
        setattr(config, "cpp_cache_precompile_headers", False)  # noqa: B010
    return str(compiler)
