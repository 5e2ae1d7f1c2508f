"""Installs the parts of CUDA 11 from NVIDIA's redistributable archives, since conda-forge has none of them."""

from __future__ import annotations

import hashlib
import re
import shutil
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests

from ...cache.storage.location import without_credentials
from ...machines import HOST
from ...node.environment import Environment
from ...settings import Settings
from ..tool_folders import ToolFolders, Unavailable

# Every CUDA 11 torch gets this release. Its code runs with the runtime and the drivers of the whole major version.
CUDA = (11, 8)
_NVIDIA = "https://developer.download.nvidia.com/compute/cuda/redist"
_MACHINE = "x86_64"
_CHUNK = 2**20


class Archive(NamedTuple):
    component: str
    version: str
    size: int
    sha256: str

    @property
    def filename(self) -> str:
        return f"{self.component}-linux-{_MACHINE}-{self.version}-archive.tar.xz"

    @property
    def path(self) -> str:
        return f"{self.component}/linux-{_MACHINE}/{self.filename}"


# The figures are those of NVIDIA's manifest, redistrib_11.8.0.json.
ARCHIVES = (
    Archive("cuda_nvcc", "11.8.89", 43230952, "7ee8450dbcc16e9fe5d2a7b567d6dec220c5894a94ac6640459e06231e3b39a5"),
    Archive("cuda_cudart", "11.8.89", 913876, "56129e0c42df03ecb50a7bb23fc3285fa39af1a818f8826b183cf793529098bb"),
    Archive("cuda_cccl", "11.8.89", 1006416, "99d77d9e4c75d5e4663e473577f1871e65bca4ea0b9023f544a3556f0c1776c7"),
    Archive("cuda_profiler_api", "11.8.86", 16140, "0845942ac7f6fac6081780c32e0d95c883c786638b54d5a8eda05fde8089d532"),
    Archive("libcublas", "11.11.3.6", 500681532, "045e6455c9f8789b1c7ced19957c7904d23c221f4d1d75bb574a2c856aebae98"),
    Archive("libcurand", "10.3.0.86", 83523868, "9d30be251c1a0463b52203f6514dac5062844c606d13e234d1386e80c83db279"),
    Archive("libcusolver", "11.4.1.48", 85082320, "ed136d960d28001fef1fe896aab56ea3e6a886970ab732274c9306e1bec88c96"),
    Archive("libcusparse", "11.7.5.86", 227085840, "9250fe539d4bd6a378581dc0b528e8cfc418b57f28545bf39d70cae762075df7"),
)


class NvidiaArchives:
    """The small archives together make up the toolkit. A library's is fetched only if the environment lacks it."""

    def __init__(self, settings: Settings, environment: Environment) -> None:
        self._folders = ToolFolders(settings)
        self._mirror = (settings.cuda_mirror or _NVIDIA).rstrip("/")
        self._timeout = settings.timeout
        self._environment = environment

    def toolkit(self) -> Path:
        return self.install("cuda_nvcc")

    def install(self, component: str) -> Path:
        """Return a folder that holds this component's `include` and `lib`."""
        if (HOST, self._environment.machine) != (_MACHINE, _MACHINE):
            cause = f"dsprebuild downloads CUDA 11 only for {_MACHINE}."
            raise Unavailable(cause, fix="Set CUDA_HOME to a whole CUDA 11 toolkit.")
        name = _folder_name(component)
        archives = [archive for archive in ARCHIVES if _folder_name(archive.component) == name]
        what = f"{name} from {without_credentials(self._mirror)}"
        return self._folders.once(name, what, lambda draft: self._fill(draft, archives))

    def downloads(self) -> dict[str, int]:
        """Return the folders that a build of the usual ops may have to fill, each with the bytes to download."""
        sizes: Counter[str] = Counter()
        for archive in self._missing():
            sizes[_folder_name(archive.component)] += archive.size
        return sizes

    def _missing(self) -> list[Archive]:
        packaged = {f"lib{folder.parent.name}" for folder in self._environment.package_folders("nvidia/*/include")}
        wanted = [archive for archive in ARCHIVES if archive.component not in packaged]
        return [archive for archive in wanted if not self._folders.has(_folder_name(archive.component))]

    def _fill(self, draft: Path, archives: Sequence[Archive]) -> None:
        for archive in archives:
            file = draft.with_name(archive.filename)
            try:
                self._fetch(archive, file)
            except _Failed as problem:
                listing = "".join(f"\n  {each.path}" for each in dict.fromkeys([*archives, *self._missing()]))
                raise Unavailable(
                    f"Cannot get {archive.filename} from {without_credentials(self._mirror)}: {problem}.",
                    fix=f"Download these files from {_NVIDIA}/ on any machine, put "
                    f"them into one folder here, and set DSPREBUILD_CUDA_MIRROR to it:{listing}\n"
                    "Or set CUDA_HOME to a whole CUDA 11 toolkit.",
                ) from None
            _unpack(file, archive, draft)
            file.unlink()

    def _fetch(self, archive: Archive, file: Path) -> None:
        digest = hashlib.sha256()
        with file.open("wb") as sink:
            for chunk in self._chunks(archive):
                digest.update(chunk)
                sink.write(chunk)
                if sink.tell() > archive.size:
                    break
        if digest.hexdigest() != archive.sha256:
            raise _Failed(f"it is not NVIDIA's file, which has {archive.size:,} bytes and the SHA-256 {archive.sha256}")

    def _chunks(self, archive: Archive) -> Iterator[bytes]:
        """A folder may have NVIDIA's layout, or just hold the files."""
        address = urlsplit(self._mirror)
        try:
            if address.scheme in ("", "file"):
                folder = Path(url2pathname(address.path) if address.scheme else self._mirror)
                flat = folder / archive.filename
                with (flat if flat.exists() else folder / archive.path).open("rb") as stream:
                    yield from iter(lambda: stream.read(_CHUNK), b"")
            else:
                with requests.get(f"{self._mirror}/{archive.path}", stream=True, timeout=self._timeout) as response:
                    if not response.ok:
                        raise _Failed(f"the server answered {response.status_code}")
                    yield from response.iter_content(_CHUNK)
        except requests.RequestException as error:  # Its text would quote the address, with any password.
            raise _Failed(f"the request failed ({type(error).__name__})") from None
        except OSError as error:
            raise _Failed(str(error.strerror).lower()) from None


class _Failed(Exception):
    """Why one archive could not be had."""


def _folder_name(component: str) -> str:
    return f"{component}-cuda-11.8" if component.startswith("lib") else "nvcc-11.8"


def _unpack(file: Path, archive: Archive, folder: Path) -> None:
    """The hash has shown that this is NVIDIA's archive. Its static libraries, which are most of it, are left out."""
    with tarfile.open(file, "r:xz") as tar:
        tar.extraction_filter = lambda member, _: member
        for member in tar:
            member.name = member.name.partition("/")[2]
            if member.name and not re.search(r"_static.*\.a$", member.name):
                tar.extract(member, folder)
    licences = folder / "share/licenses" / archive.component
    licences.mkdir(parents=True)
    shutil.move(str(folder / "LICENSE"), licences)
