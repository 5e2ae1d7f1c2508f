"""Turns each kind of file that lists an environment into lines of a requirements file."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet

from ..errors import UsageError
from ..settings.textfile import read_text, read_toml

NEEDED = ("torch", "deepspeed")  # Their exact builds decide the ops.
FREEZE = "give the output of `pip freeze` or `uv export`."
_MAX_FILES = 8
_MAX_MIB = 16  # A lock lists each wheel of each package.
_INDEX_OPTIONS = {"-i": "--index-url", "-f": "--find-links"}
_OPTION = re.compile(r"(-\w|--[\w-]+)[ =]*(.*)")
# pip and uv write a checkout as its path or address, and pip may add a comment with its name.
_CHECKOUT = re.compile(
    r"(?i)(?:-e |--editable\b|[./~]|\w+\+?\w*://).*?(?<![\w-])(torch|deepspeed)(?:\.git)?/?(?:[@\[&#].*)?"
    r"|# Editable .*\((torch|deepspeed)==.*"
)
_CONDAS_TORCH = re.compile(r"(?m)^[ \t]*(?:- *[\"']?(?:[\w/-]+::)?pytorch(?:-[cg]pu)?(?![\w-])|pytorch=[^=]|@EXPLICIT)")


class Line(NamedTuple):
    place: str
    text: str  # It is a requirement, or an index's option such as `--extra-index-url URL`.


class Listing(NamedTuple):
    lines: Iterable[Line]
    how_to_pin: str  # This is the next step if the file has no exact version of `{name}`.


def read_listing(file: Path, markers: Mapping[str, str]) -> Listing:
    """Tell the kind of a file by its content. `markers` describe the environment's Python and machine."""
    text = read_text(file, _MAX_MIB)
    if _CONDAS_TORCH.search(text):
        raise UsageError(
            f"{file} lists a conda environment. conda's torch is another build than pip's, so no pin gives it.",
            fix="Make or copy that environment here, and name it with --python.",
        )
    if re.search(r"(?m)^dependencies:", text):
        return Listing(_pip_part(file, text), f"Pin {{name}} under its `pip:` key, or {FREEZE}")
    if not re.search(r"""(?m)^[ \t]*\[\[?[ \t]*[\w."'-]+[ \t]*\]""", text):
        return Listing(_requirements(file, []), f"Add a line such as {{name}}==VERSION, or {FREEZE}")
    with _as_written_by_its_tool(file):
        table = read_toml(file, _MAX_MIB)
        if "project" in table and (lock := file.with_name("uv.lock")).is_file() and lock != file:
            return read_listing(lock, markers)
        _require_python(file, table.get("project", table), markers)
        if "project" in table:
            return Listing(list(_project(file, table)), f"Pin {{name}} with == in its dependencies, or {FREEZE}")
        if "package" in table and "metadata" not in table:
            return Listing(list(_locked(file, table, markers)), f"Run `uv add {{name}}`, or {FREEZE}")
    raise UsageError(f"{file} is TOML, but neither a uv.lock nor a standard pyproject.toml.", fix=f"Instead, {FREEZE}")


@contextmanager
def _as_written_by_its_tool(file: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        raise UsageError(f"{file} has a value that uv would not accept.", fix=f"Instead, {FREEZE}") from None


def _require_python(file: Path, table: Mapping[str, Any], markers: Mapping[str, str]) -> None:
    allowed = SpecifierSet(table.get("requires-python", ""))
    version = markers["python_version"]
    if not any(f"{version}.{patch}" in allowed for patch in range(100)):
        raise UsageError(f"{file} is for Python {allowed}, not {version}.", fix="Name yours with --python-version.")


def _requirements(file: Path, opened: list[Path]) -> Iterator[Line]:
    """Yield the lines of a requirements file, those of the files that `-r` and `-c` name included."""
    opened.append(file)
    if len(opened) > _MAX_FILES:
        raise UsageError(f"{opened[0]} leads to over {_MAX_FILES} files.", fix="Give the output of `pip freeze`.")
    return _in_pips_syntax(file, enumerate([*read_text(file).split("\n"), ""], 1), opened)


def _in_pips_syntax(file: Path, numbered: Iterable[tuple[int, str]], opened: list[Path]) -> Iterator[Line]:
    pending = ""
    for number, text in numbered:
        place = f"{file}, line {number}"
        if checkout := _CHECKOUT.fullmatch(text.strip()[:1000]):
            yield Line(place, checkout[1] or checkout[2])
        pending += re.sub(r"(^|\s)#.*", "", text).rstrip()
        if pending.endswith("\\"):
            pending = pending[:-1]
            continue
        line, pending = re.split(r"\s--hash", pending)[0].strip(), ""
        if not line.replace("\t", " ").isprintable():
            raise UsageError(f"{place}: this is not text.", fix="Is it the right file?")
        if not (option := _OPTION.fullmatch(line)):
            yield Line(place, line)
        elif option[1] in ("-r", "--requirement", "-c", "--constraint"):
            if "://" in option[2]:
                raise UsageError(f"{place} names a file by URL.", fix="Download it, and name the copy.")
            yield from _requirements(file.parent / option[2], opened)
        elif (name := _INDEX_OPTIONS.get(option[1], option[1])) in ("--extra-index-url", *_INDEX_OPTIONS.values()):
            yield Line(place, f"{name} {_as_url(os.path.expandvars(option[2]), file)}")


def _as_url(location: str, file: Path) -> str:
    return location if "://" in location else (file.parent / location).resolve().as_uri()


def _pip_part(file: Path, text: str) -> Iterator[Line]:
    """Yield the lines below `- pip:` in a file of conda's."""
    items, depth = [], None
    for number, line in enumerate(text.split("\n"), 1):
        if item := re.match(r"(\s*)- +(.*)", line):
            if depth is not None and len(item[1]) > depth:
                items.append((number, re.sub(r"""^(["'])(.*)\1""", r"\2", item[2])))
            else:
                depth = len(item[1]) if item[2].startswith("pip:") else None
    return _in_pips_syntax(file, items, [file])


def _project(file: Path, table: Mapping[str, Any]) -> Iterator[Line]:
    """Yield the dependencies of a pyproject.toml, and torch and DeepSpeed from its extras and groups too."""
    project, tools = table["project"], table.get("tool", {})
    uv = tools.get("uv", {})
    has_own_index = uv.keys() & {"index", "index-url", "extra-index-url"} or "source" in tools.get("poetry", {})
    if has_own_index or {name.lower() for name in uv.get("sources", {})}.intersection(NEEDED):
        raise UsageError(
            f"{file} names sources of its own for packages, so its pins don't tell which builds are installed.",
            fix=f"Run `uv lock` beside it, or {FREEZE}",
        )
    groups = [*project.get("optional-dependencies", {}).values(), *table.get("dependency-groups", {}).values()]
    optional = [text for group in groups for text in group if isinstance(text, str) and text.lower().startswith(NEEDED)]
    for text in [*project.get("dependencies", []), *optional]:
        yield Line(str(file), text.strip().lstrip("-"))


def _locked(file: Path, table: Mapping[str, Any], markers: Mapping[str, str]) -> Iterator[Line]:
    """Yield the packages of a uv.lock that this Python and machine get, and the indexes that they need."""
    packages = table["package"]
    # Where extras exclude each other, only the one that was installed would tell which entry counts.
    chosen = packages if table.get("conflicts") else list(_for_this_environment(packages, markers))
    times = Counter(package["name"] for package in chosen)
    if twice := [name for name in NEEDED if times[name] > 1]:
        raise UsageError(
            f"{file} has several builds of {twice[0]}, for different extras or groups.",
            fix="Give the output of `uv export --extra NAME`, or of `pip freeze`.",
        )
    # Most packages come from the default index, for which this machine may have a mirror.
    registries = Counter(package["source"].get("registry") for package in packages)
    default = max(filter(None, registries), key=registries.__getitem__, default=None)
    for package in (each for each in chosen if times[each["name"]] == 1):
        yield Line(str(file), _as_requirement(package, file))
        registry = package["source"].get("registry", "")
        if "://" in registry and (registry != default or "+" in package["version"]):
            yield Line(str(file), f"--extra-index-url {registry}")
        elif registry and "://" not in registry and os.path.isdir(file.parent / registry):
            yield Line(str(file), f"--find-links {_as_url(registry, file)}")


def _for_this_environment(packages: list[dict[str, Any]], markers: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """A lock covers every platform. Its markers stand on a package's entry, and on each mention of it."""

    def holds(marker: str | None) -> bool:
        return not marker or Marker(marker).evaluate({"extra": "", **markers})

    mentions: dict[str, list[dict[str, Any]]] = {}
    for package in packages:
        groups = [*package.get("optional-dependencies", {}).values(), *package.get("dev-dependencies", {}).values()]
        for mention in (each for group in (package.get("dependencies", []), *groups) for each in group):
            mentions.setdefault(mention["name"], []).append(mention)
    for package in packages:
        its_mentions = [each.get("marker") for each in mentions.get(package["name"], [{}])]
        if any(map(holds, package.get("resolution-markers", [None]))) and any(map(holds, its_mentions)):
            yield package


def _as_requirement(package: Mapping[str, Any], file: Path) -> str:
    name, source = package["name"].lstrip("-"), package["source"]
    if "registry" in source:
        return f"{name}=={package['version']}"
    if "git" in source:
        address, _, commit = source["git"].partition("#")
        return f"{name} @ git+{address.partition('?')[0]}@{commit}"
    location = source.get("url") or next(iter(source.values()), "")  # Each other kind of source is one path.
    return f"{name} @ {_as_url(location, file)}"
