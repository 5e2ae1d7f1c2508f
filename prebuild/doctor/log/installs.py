"""What a log shows of an install that failed, and the command that installs DeepSpeed with nothing compiled in."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from packaging.utils import canonicalize_name

from ...providers.catalog import install_variables
from .scan import Hit, values
from .versions import release_in

SOURCE = "SOURCE"  # This word stands for a checkout whose place the log does not show.

# Each of these binaries is of a package that has another name, and is on the index under that name.
_PACKAGE_OF_MODULE = {
    "causal_conv1d_cuda": "causal-conv1d",
    "flash_attn_2_cuda": "flash-attn",
    "flash_attn_cuda": "flash-attn",
    "selective_scan_cuda": "mamba-ssm",
    "torch_cluster": "torch-cluster",
    "torch_scatter": "torch-scatter",
    "torch_sparse": "torch-sparse",
}
_CHECKOUT = re.compile(r"""(?:["'](/[\w./@+=,~() -]*?)|(?:^|\s)(/[\w./@+=,~-]*?))/(?:setup|op_builder/\w+)\.py""")
# pip and uv unpack a release into the first kind of folder, and clone an address into the second.
_UNPACKED = re.compile(r"/pip-(?:install|wheel|download)-|/(?:sdists|built-wheels)-v\d+/|/deepspeed-[\d.]+$")
_CLONED = re.compile(r"/pip-req-build-|/git-v\d+/")


class Package(NamedTuple):
    """A compiled package other than DeepSpeed. Its name and version are safe to print."""

    name: str
    version: str = ""
    is_published: bool = False  # It came from an index. Otherwise the index may have a stranger's package of this name.


def package_in(hits: Mapping[str, Hit]) -> Package | None:
    """Return the package that could not be installed, or whose binary does not fit torch."""
    for name in map(canonicalize_name, values(hits, "package", "installing-package")):
        if name != "deepspeed":
            fetched = hits["package-fetched"].variants if "package-fetched" in hits else []
            own = [each for each in fetched if canonicalize_name(each["package"]) == name]
            versions = {each["package_version"] for each in own if "package_version" in each}
            return Package(name, versions.pop() if len(versions) == 1 else "", is_published=bool(own))
    for module in values(hits, "module", "package-for-other-torch"):
        return Package(_PACKAGE_OF_MODULE.get(module, module), is_published=module in _PACKAGE_OF_MODULE)
    return None


def is_installing_deepspeed(hits: Mapping[str, Hit]) -> bool:
    is_named = "installing-deepspeed" in hits or "deepspeed" in values(hits, "package", "installing-package")
    is_install = "setup-code" in hits or "install-failed" in hits
    return is_named or (is_install and "deepspeed-loader-code" in hits and not package_in(hits))


def install_line(hits: Mapping[str, Hit], python: str | None) -> str:
    """Return the command that has to come before a build, or nothing if DeepSpeed is installed as it should be.

    It names `python`, which need not be the active environment's.
    """
    is_first = is_installing_deepspeed(hits)
    if not is_first and "compiled-in" not in hits:
        return ""
    is_uv, release = "installer-is-uv" in hits, release_in(hits)
    pip = "uv pip" if is_uv else shlex.join([python, "-m", "pip"] if python else ["pip"])
    target = ["--python", shlex.quote(python)] if is_uv and python else []
    if is_first:
        words = _checkout(hits) or [f"deepspeed=={release}" if release else "deepspeed"]
    else:
        # The installer's cache holds the wheel with the ops in it, and a bare name would bring another release.
        installed = " ".join([pip, "show deepspeed", *target, "| sed -n 's/^Version: //p'"])
        words = ["--force-reinstall --no-deps --no-cache-dir", f"deepspeed=={release or f'$({installed})'}"]
    return " ".join([install_variables(release), pip, "install", *words, *target])


def _checkout(hits: Mapping[str, Hit]) -> list[str]:
    """Return the words that install the user's own source as they did, or none if a release was being installed."""
    quotes = (hits[rule].quote.text for rule in ("deepspeed-loader-code", "setup-frame") if rule in hits)
    folders = [found[1] or found[2] for found in map(_CHECKOUT.search, quotes) if found]
    folder = next((each for each in folders if "-packages/" not in each), "")
    is_by_address = "deepspeed-by-address" in hits
    if not is_by_address and (not folder or _UNPACKED.search(folder)):
        return []
    is_gone = not folder or _UNPACKED.search(folder) or _CLONED.search(folder)
    source = SOURCE if is_gone else shlex.quote(folder)
    return ["-e", source] if "editable-install" in hits else [source]
