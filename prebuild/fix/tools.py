"""The packages that compiling needs. A base install fetches them into the build folder, not its environment."""

from __future__ import annotations

import platform
import sys
from importlib import invalidate_caches, metadata
from importlib.util import find_spec
from pathlib import Path

from ..builder.tool_folders import ToolFolders
from ..installer.packages import requirements_in
from ..installer.programs import find_installer
from ..model import HOOK_PROJECT
from ..model.document import fingerprint
from ..node.finding import find_environment
from ..settings import Settings

TOOLS_BYTES = 100 * 10**6
_MODULES = {
    "ninja": "ninja",
    "py-rattler": "rattler",
    "pyelftools": "elftools",
    "rich": "rich",
    "unearth": "unearth",
}  # by project


def has_tools(settings: Settings) -> bool:
    """Tell whether this process can compile. That puts tools which were fetched earlier on its path."""
    if all(map(find_spec, _MODULES.values())):
        return True
    if not ToolFolders(settings).has(_folder_name()):
        return False
    fetch_tools(settings)
    return True


def fetch_tools(settings: Settings) -> None:
    def fill(draft: Path) -> None:
        find_installer(find_environment(sys.executable)).install(["--target", draft, *_requirements()])

    folder = ToolFolders(settings).once(_folder_name(), "dsprebuild's build tools from your package index", fill)
    sys.path.insert(0, str(folder))
    invalidate_caches()


def _requirements() -> list[str]:
    version = ".".join(platform.python_version_tuple()[:2])
    extra = requirements_in(metadata.requires(HOOK_PROJECT) or (), version, "build")
    return [f"{each.name}{each.specifier}" for each in extra if each.name in _MODULES]


def _folder_name() -> str:
    return f"python-tools-{fingerprint([sys.implementation.cache_tag, platform.machine(), _requirements()], 8)}"
