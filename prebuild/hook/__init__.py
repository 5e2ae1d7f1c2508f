"""Gives a job prebuilt ops where it would compile them.

`dsprebuild.pth` runs this module in every Python of the environment, so it imports nothing. It only watches for
the modules that providers patch.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# For each module to patch, the folder in `providers/` that has the patch.
_WATCHED = {
    "deepspeed.ops.op_builder.builder": "deepspeed",
    "op_builder.builder": "deepspeed",
    "deepspeed.ops": "deepspeed",
    "deepspeed.env_report": "deepspeed",
    "torch.utils.cpp_extension": "extension",
    "triton.backends": "triton",
    "triton.runtime.driver": "triton",
    "triton.compiler.make_launcher": "triton",
}


class Watcher:
    """An import finder that finds nothing by itself."""

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _WATCHED:
            return None
        from .patching import patched_spec

        return patched_spec(_WATCHED[name], name, path, target, after=cls)


def install() -> None:
    if Watcher not in sys.meta_path:
        sys.meta_path.insert(0, Watcher)
