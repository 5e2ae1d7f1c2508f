"""The folder in which one environment's ops are compiled. Objects stay there from one run to the next."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ..cache.contents import content_of
from ..cache.locks import best_effort_lock
from ..errors import BuildError, DiskError
from ..model.document import fingerprint
from ..node.installation import Installation
from .toolchain import Toolchain

OBJECTS = "objects"
SCRATCH = "scratch"  # precompiled headers, binaries and wheels on their way
_WAIT_SECONDS = 4 * 3600
_KEEP_SECONDS = 14 * 86400
_SYSTEM_HEADERS = Path("/usr/include")


class Workshop:
    """Its path is the same in every run, because nvcc hashes absolute paths into symbol names."""

    def __init__(self, build_dir: Path, installation: Installation, name: str = "") -> None:
        self.root = build_dir / "-".join(filter(None, [installation.environment.key, name]))
        self._installation = installation
        self.log = build_dir / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"

    @contextmanager
    def occupied(self, note: Callable[[str], None]) -> Iterator[None]:
        try:
            for folder in (self.root / OBJECTS, self.log.parent):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DiskError(
                f"Cannot build in {self.root}: {error.strerror}. Set DSPREBUILD_BUILD_DIR to a writable folder."
            ) from None
        waiting = f"Waiting for another build in {self.root}, for at most {_WAIT_SECONDS // 3600} hours."
        with best_effort_lock(self.root / "lock", wait=_WAIT_SECONDS, on_wait=lambda: note(waiting)) as in_time:
            if not in_time:
                raise BuildError(f"Another build still holds {self.root}. End it, or set DSPREBUILD_BUILD_DIR.")
            self._sweep()
            (self.root / SCRATCH / "links").mkdir(parents=True)
            try:
                yield
            finally:
                self._sweep()

    def scratch(self, *names: str) -> Path:
        folder = self.root.joinpath(SCRATCH, *names)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def fresh_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch()))

    def copy_sources(self, inputs: Mapping[str, str]) -> None:
        """Compilers read a copy that has the planned digests, so an upgrade meanwhile can't mislabel a binary."""
        copy = self.scratch() / "deepspeed"
        shutil.copytree(
            self._installation.deepspeed, copy, ignore=shutil.ignore_patterns("*.py", "__pycache__", "*.so")
        )
        self.link("deepspeed", copy)
        for file, digest in inputs.items():
            if not (copy / file).is_file() or content_of(copy / file).sha256 != digest:
                raise BuildError(f"deepspeed/{file} changed after the build was planned. Run the command again.")

    def link_roots(self, toolchain: Toolchain, python_headers: Path) -> list[str]:
        """Make the roots that recipes name. Returns the include folders that every compile needs besides."""
        installation = self._installation
        self.link("torch", installation.torch)
        self.link("site", installation.torch.parent)
        self.link("python", python_headers)
        toolkit_headers = toolchain.toolkit.headers if toolchain.toolkit else _SYSTEM_HEADERS
        self.link("cuda/include", self.scratch("empty") if toolkit_headers == _SYSTEM_HEADERS else toolkit_headers)
        # Debian keeps CUDA's headers and part of Python's among the system's. The managed compiler may see
        # those, but nothing of the host's C library.
        lent = self.scratch("system")
        folders = toolchain.compiler.include_folders() if toolchain.compiler.is_managed else [_SYSTEM_HEADERS]
        multiarch = _SYSTEM_HEADERS / "x86_64-linux-gnu"
        wanted = [multiarch] if python_headers.parent == _SYSTEM_HEADERS and multiarch.is_dir() else []
        if toolchain.toolkit and toolkit_headers == _SYSTEM_HEADERS:
            wanted = list(_SYSTEM_HEADERS.iterdir())
        for entry in wanted:
            if not any((folder / entry.name).exists() for folder in folders):
                (lent / entry.name).symlink_to(entry)
        return [str(lent.relative_to(self.root))]

    def include_folder(self, headers: Mapping[str, str]) -> str:
        """A folder with these texts, by their names in an `#include`."""
        for name, text in headers.items():
            (self.scratch("include", os.path.dirname(name)) / os.path.basename(name)).write_text(text)
        return f"{SCRATCH}/include"

    def alias(self, path: Path) -> str:
        """A plain relative name for a file or folder elsewhere, whatever characters its path has."""
        return self.link(f"{SCRATCH}/links/{fingerprint(str(path), 8)}", path)

    def link(self, name: str, target: Path) -> str:
        link = self.root / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        return name

    def _sweep(self) -> None:
        shutil.rmtree(self.root / SCRATCH, ignore_errors=True)
        for file in [*(self.root / OBJECTS).iterdir(), *self.log.parent.iterdir()]:
            with suppress(FileNotFoundError):  # other workshops sweep the logs too
                if file.suffix == ".part" or file.stat().st_mtime < time.time() - _KEEP_SECONDS:
                    file.unlink()
