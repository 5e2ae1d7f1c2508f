"""Gives a job prebuilt ops where it would compile them.

`dsprebuild.pth` or `dsprebuild.start` runs this module in every Python of the environment, so it imports nothing
new. It only watches for the modules that providers patch. After an interrupted install it may be our only file.
"""

import os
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
    "torch._inductor.cpp_builder": "inductor",
    "torch._inductor.codecache": "inductor",
    "triton.backends": "triton",
    "triton.runtime.driver": "triton",
    "triton.compiler.make_launcher": "triton",
    "torch._inductor.compile_fx": "kernels",
    "triton.compiler.compiler": "kernels",
    "triton.runtime.autotuner": "kernels",
    "triton.runtime.cache": "kernels",
}


class Watcher:
    """An import finder that finds nothing by itself."""

    _is_whole: "bool | None" = None

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # The settings know this variable too, but it has to work when no other module of ours can be imported.
        if name not in _WATCHED or os.getenv("DSPREBUILD_DISABLE", "").strip().lower() in ("1", "true", "yes", "on"):
            return None
        if cls._is_whole is None:
            cls._is_whole = is_whole(site := __file__.rsplit("/", 3)[0])
            if not cls._is_whole and sys.stderr:
                sys.stderr.write(f"dsprebuild: half installed in {site}, and so off. `dsprebuild fix` finishes that.\n")
        if not cls._is_whole:
            return None
        from .patching import patched_spec

        return patched_spec(_WATCHED[name], name, path, target, after=cls)


def is_whole(site: str) -> bool:
    """Tell whether the install of dsprebuild that starts from this folder, if there is one, has all its files."""
    try:
        names = [name for name in os.listdir(site) if name.startswith("dsprebuild")]
    except OSError:
        return True
    records = [f"{site}/{name}" for name in names if name.startswith("dsprebuild-") and name.endswith(".dist-info")]
    is_started = any(name.startswith("dsprebuild_hook.") for name in names)
    # pip and uv write INSTALLER after all the files. Some distributions' installers never write it.
    return not is_started or any(os.path.exists(f"{each}/INSTALLER") or _has_files(site, each) for each in records)


def _has_files(site: str, record: str) -> bool:
    try:
        with open(f"{record}/RECORD", encoding="utf-8") as lines:
            return all(os.path.exists(f"{site}/{line.partition(',')[0]}") for line in lines if ".py," in line)
    except OSError:
        return False


def install() -> None:
    if Watcher not in sys.meta_path:
        sys.meta_path.insert(0, Watcher)
