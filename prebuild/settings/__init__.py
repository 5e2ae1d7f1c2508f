"""Settings: a flag, then `DSPREBUILD_<NAME>`, then the configuration files, then the default."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..backports import cache
from ..errors import UsageError
from ..lazy import NamedTuple
from ..messages import say
from . import values
from .textfile import known_keys, our_spelling, read_toml

SITE_FILE = Path("/etc/dsprebuild/config.toml")
SITE_WHEEL_FILE = "dsprebuild_site.toml"  # A site's wheel installs it among the packages.
_FIX_FILE = "etc/dsprebuild/fix.toml"
SECRETS = ("token",)


class Settings(NamedTuple):
    cache: str
    build_dir: Path
    origins: dict[str, str]  # where each setting that is not a default came from
    token_home: str | None = None  # the cache that a token from a file is for; None if any may have it
    inherits_keys: bool = False  # `trusted_keys` comes from an environment that this one is layered on.
    loaded_for: tuple[Path | None, Sequence[str | Path]] = (None, ())  # the arguments of `load_settings`
    upstream: tuple[str, ...] = ()
    report_misses: bool = True
    store: Path | None = None
    site_store: Path = Path("/var/cache/dsprebuild")
    on_miss: str = "error"
    on_extension_miss: str = "jit"
    disable: bool = False
    signing_key: Path | None = None
    trusted_keys: tuple[Path, ...] = ()
    token: str | None = None
    allow_http: bool = False
    timeout: float = 10
    build_wait: float = 1800
    builder_python: Path | None = None
    conda_channel: str = "conda-forge"
    cuda_mirror: str | None = None
    log: str = "warning"
    audit_log: Path | None = None

    @property
    def python_that_builds(self) -> str | None:
        """`builder_python` counts while it exists. uvx's environments come and go."""
        return str(self.builder_python) if self.builder_python and os.path.exists(self.builder_python) else None

    def read_keys(self) -> list[bytes]:
        """Return the trusted keys. A job that has none imports nothing for them."""
        if not self.trusted_keys:
            return []
        from .keys import read_trusted_keys

        return read_trusted_keys(self.trusted_keys)

    def __repr__(self) -> str:
        return "Settings(...)"  # This keeps credentials out of tracebacks that show variables.


PARSERS: dict[str, values.Parser] = {
    "cache": values.location,
    "upstream": values.locations,
    "report_misses": values.switch,
    "store": values.node_path,
    "site_store": values.node_path,
    "on_miss": values.choice("error", "build", "wait", "jit"),
    "on_extension_miss": values.choice("error", "build", "wait", "jit"),
    "disable": values.switch,
    "signing_key": values.path,
    "trusted_keys": values.paths,
    "token": values.token,
    "allow_http": values.switch,
    "timeout": values.seconds,
    "build_dir": values.node_path,
    "build_wait": values.seconds,
    "builder_python": values.path,
    "conda_channel": values.text,
    "cuda_mirror": values.location,
    "log": values.choice("warning", "info"),
    "audit_log": values.node_path,
}


def load_settings(prefix: Path | None, path: Sequence[str | Path] = (), **flags: object) -> Settings:
    """Load the settings for the environment at `prefix`, with `path` as its `sys.path`. A flag of None is not given."""
    return merge_settings(flags, os.environ, *_files_of(prefix, path))._replace(loaded_for=(prefix, path))


def saved_settings(prefix: Path, path: Iterable[str | Path]) -> Settings:
    """Load the settings as a job has them that gets none of our variables."""
    return merge_settings({}, {}, *_files_of(prefix, path))


def _files_of(prefix: Path | None, path: Iterable[str | Path]) -> tuple[list[Path], list[Path]]:
    """Return all of an environment's files, and those among them that belong to its bases."""
    path = list(sys.path if prefix == Path(sys.prefix) else path)
    bases = _base_files(prefix, path)
    from_wheels = [Path(entry, SITE_WHEEL_FILE) for entry in path if str(entry).endswith("-packages")]
    return config_files(prefix, [*bases, *from_wheels]), bases


def _base_files(prefix: Path | None, path: Iterable[str | Path]) -> list[Path]:
    """Return the files of the other environments whose packages this one imports."""
    found = (re.fullmatch(r"(.*)/lib(?:64)?/python3[^/]*/(?:site|dist)-packages/?", str(entry)) for entry in path)
    prefixes = dict.fromkeys(Path(each[1] or "/") for each in found if each)
    files = [environment_file(base) for base in prefixes if base != prefix]
    return [file for file in files if file not in (SITE_FILE, Path(os.environ.get("DSPREBUILD_CONFIG", "")))]


def merge_settings(
    flags: Mapping[str, object], variables: Mapping[str, str], files: list[Path], bases: Collection[Path] = ()
) -> Settings:
    """Load the settings from just these sources. Of the files, the first that sets a name wins.

    Those of the files that are also in `bases` give only their trusted keys. The keys that a site's wheel or
    `fix` has brought count only where nothing else sets any, and the upstream caches of `fix` come after all others.
    """
    origins: dict[str, str] = {}
    chosen: dict[str, Any] = {}
    urls: dict[str, str] = {}  # the caches that files name, by file
    for name, value, origin, base in sorted(_given(flags, variables, files), key=_are_keys_of_a_site):
        if name != "trusted_keys" and origin in map(str, bases):
            continue
        try:
            parsed = PARSERS[name](value, base)
        except values.BadValue as error:
            raise UsageError(f"{origin}: {name!r} {error.cause}", fix=error.fix) from None
        if parsed is None:
            continue
        if name == "upstream" and origin.endswith(_FIX_FILE) and isinstance(parsed, tuple):
            chosen[name] = (*chosen.get(name, ()), *parsed)
        chosen.setdefault(name, parsed)
        origins.setdefault(name, origin)
        if name == "cache" and origin in map(str, files) and "://" in str(parsed):
            urls[origin] = str(parsed)
    if "trusted_keys" not in chosen and variable_name("trusted_keys") in variables:
        raise UsageError(f"{variable_name('trusted_keys')} is empty.", fix=values.NAME_KEYS)
    if origins.get("token", "") in map(str, files):
        chosen["token_home"] = urls.get(origins["token"]) or next(iter(urls.values()), "")
    chosen.setdefault("cache", default_cache())
    chosen.setdefault("build_dir", user_folder("XDG_CACHE_HOME", ".cache") / "build")
    return Settings(origins=origins, inherits_keys=origins.get("trusted_keys", "") in map(str, bases), **chosen)


def _are_keys_of_a_site(given: tuple[str, object, str, Path]) -> bool:
    return given[0] == "trusted_keys" and given[2].endswith((SITE_WHEEL_FILE, _FIX_FILE))


def _given(
    flags: Mapping[str, object], variables: Mapping[str, str], files: list[Path]
) -> Iterator[tuple[str, object, str, Path]]:
    for name, value in flags.items():
        if value is not None:
            yield name, value, "--" + name.replace("_", "-"), Path()
    for name in PARSERS:
        if value := variables.get(variable_name(name)):
            yield name, value, variable_name(name), Path()
    for file in files:
        for name, value in read_config_file(file).items():
            yield name, value, str(file), file.parent


def read_config_file(file: Path) -> dict[str, object]:
    """Return a file's settings. Releases share these files, so a later release's setting is passed over."""
    table = read_toml(file)
    for key in [key for key, value in table.items() if _is_of_later_release(our_spelling(key), value)]:
        _warn_once(f"{file}: this dsprebuild does not know the setting {key[:64]!r}, and ignores it.")
        del table[key]
    return known_keys(table, PARSERS, str(file))


def _is_of_later_release(name: str, value: object) -> bool:
    """A misspelt setting, a table that may hide settings, or a word on trust is never passed over."""
    if name in PARSERS or isinstance(value, dict) or re.search("trust|key|sign", name):
        return False
    import difflib

    extends_a_name = name.startswith(tuple(f"{known}_" for known in PARSERS))
    return extends_a_name or not difflib.get_close_matches(name[:100], PARSERS, cutoff=0.75)


@cache
def _warn_once(message: str) -> None:
    say(f"Warning: {message}")


def default_cache() -> str:
    return str(user_folder("XDG_DATA_HOME", ".local/share") / "cache")


def variable_name(setting: str) -> str:
    return f"DSPREBUILD_{setting.upper()}"


def environment_file(prefix: Path) -> Path:
    return prefix / "etc/dsprebuild/config.toml"


def builder_file(prefix: Path) -> Path:
    """Return the file in which `fix` saved `builder_python` up to release 0.2.0."""
    return environment_file(prefix).with_name("builder.toml")


def fix_file(prefix: Path) -> Path:
    """Return the file in which `fix` names its caches. It is the weakest of all, and `fix --undo` deletes it."""
    return prefix / _FIX_FILE


def config_files(prefix: Path | None, of_packages: Iterable[Path] = ()) -> list[Path]:
    """Return the configuration files, the strongest first. The one that DSPREBUILD_CONFIG names must exist."""
    named = os.environ.get("DSPREBUILD_CONFIG")
    usual = [environment_file(prefix), builder_file(prefix), *of_packages] if prefix else []
    if named == "":  # An unset shell variable gives this, and the file that was meant may hold trusted keys.
        raise UsageError("DSPREBUILD_CONFIG is empty.", fix="Name the configuration file, or unset the variable.")
    own_folder = user_folder("XDG_CONFIG_HOME", ".config")
    if os.path.lexists(own_folder.parent):  # It can't be seen if the job's home is absent or another user's.
        usual.append(own_folder / "config.toml")
    usual += [SITE_FILE, fix_file(prefix)] if prefix else [SITE_FILE]
    return ([Path(named)] if named else []) + [file for file in usual if not _is_surely_absent(file)]


def _is_surely_absent(file: Path) -> bool:
    """A file behind a closed folder or a dangling link may hold trusted keys, so reading it has to fail."""
    for path in (file, *file.parents):
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return False
        return path != file and os.path.exists(path)
    return True


def user_folder(variable: str, default: str) -> Path:
    """Return our folder in an XDG base directory. It may not exist, since an unknown UID has no home."""
    home = os.path.expanduser("~")
    base = os.environ.get(variable) or os.path.join("/nonexistent" if home == "~" else home, default)
    return Path(base, "dsprebuild")


def is_disabled_by_variable() -> bool:
    """The variable has to work even when a configuration file is broken."""
    return os.environ.get(variable_name("disable"), "").strip().lower() in values.YES
