"""Making a bundle: choosing its ops, and adding the files that install them. `copy` brings the ops themselves."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..builder.packing import pack_own_wheel
from ..builder.toolchain.conda import Conda
from ..builder.toolchain.managed import managed_python
from ..cache import layout
from ..errors import CorruptError, MissError, UsageError
from ..installer.packages import lacking_for
from ..installer.programs import run_program
from ..lookups import usual_anywhere
from ..machines import HOST
from ..messages import say
from ..misses.advice import merged_fixes
from ..model.ops import OpChoice
from ..model.trust import signatures_on
from ..model.wheel import Record
from ..node.hashing import content_of
from ..providers.catalog import training_set, unasked_ops
from ..resolver.records import records_for
from ..resolver.resolver import Resolver
from ..settings.keys import read_signing_key
from .installing import misses_in_cache, reasons
from .label import FOLDER, LABEL, SCRIPT, Label, pip_in

_SCRIPT_SOURCE = Path(__file__).parent / "scripts" / SCRIPT
_SCRIPT_START = b'"""Install this folder\'s ops and dsprebuild\'s hook'  # in every release
_CHECK_INDEX = "A bundle is made where pip reaches an index. Check pip's settings, then run this command again."


def ops_to_bundle(
    resolvers: Sequence[Resolver], accelerator: str, choice: OpChoice | None, *, any_hardware: bool
) -> list[str]:
    """Return the chosen ops, or else all that were built for the environment. Raise if the cache lacks one."""
    resolver = resolvers[0]
    environment = resolver.environment
    if choice and not choice.is_everything:
        wanted = set(choice.names)
    else:
        usual = usual_anywhere(resolvers, accelerator)
        built, _ = records_for(resolver, accelerator, usual, any_hardware=True)
        wanted = {record.artifact.op for record in built} or set(usual)
    ops = sorted(wanted.union(unasked_ops(environment, accelerator)))
    if misses := misses_in_cache(resolvers, accelerator, ops, any_hardware=any_hardware):
        cause = f"No bundle was made, because {resolver.cache} lacks ops for {environment}:{reasons(misses)}"
        raise MissError(cause + "\n".join(merged_fixes(misses)))
    if not choice and (unbuilt := [op for op in training_set(environment, accelerator) if op not in ops]):
        say(f"Warning: not built, so a job inside that needs one would fail: {', '.join(unbuilt)}")
    return ops


def require_room(bundle: Path) -> None:
    """Refuse a folder in which the bundle's script or wheels would replace the user's own files."""
    ours = set()
    with suppress(OSError, CorruptError):
        ours = {bundle / FOLDER / name for name in (LABEL, *Label.read(bundle).wheels)} | {bundle / FOLDER}
    if (script := bundle / SCRIPT).is_file() and script.read_bytes().startswith(_SCRIPT_START):
        ours.add(script)
    for path in (script, bundle / FOLDER, *(bundle / FOLDER).glob("*")):
        if os.path.lexists(path) and path not in ours:
            raise UsageError(f"{path} exists, and is no part of a bundle.", fix="Move it, or choose another folder.")


def add_installer(bundle: Path, resolver: Resolver, accelerator: str, ops: list[str], packages: list[Record]) -> Path:
    """Write the script and its wheels, in place of those of an earlier bundle in that folder. Return the script."""
    environment, source = resolver.environment, str(resolver.cache)
    version, machine = environment.python_version, environment.machine
    # This host can't run another machine's Python. One of the same version needs the same packages.
    python = environment.python
    if machine != HOST:
        python = str(managed_python(Conda(resolver.settings), version) / "bin/python")
    key = read_signing_key(resolver.settings.signing_key) if resolver.settings.signing_key else None
    if resolver.settings.trusted_keys and not key:
        say("Warning: signing_key is not set, so an environment with trusted_keys will refuse this bundle's installer.")
    metadata = [resolver.cache.storage.read(layout.wheel_metadata(each.wheel)) or b"" for each in packages]
    if lacking := ", ".join(map(str, lacking_for(environment, metadata))):
        say(f"Warning: a bundle does not hold what its packages require, so have these inside: {lacking}")
    say(f"Downloading dsprebuild's requirements for Python {version}.")
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=bundle) as scratch:
        (draft := Path(scratch, FOLDER)).mkdir()
        _download(python, version, machine, draft, Path(scratch))
        wheels = {file.name: content_of(file).sha256 for file in sorted(draft.iterdir())}
        label = Label(
            version,
            machine,
            accelerator,
            ops,
            source,
            str(bundle),
            wheels,
            content_of(_SCRIPT_SOURCE).sha256,
            packages=[each.artifact.id for each in packages],
        )
        (draft / LABEL).write_bytes(label._replace(signatures=signatures_on(label.signed.message, key)).dump())
        shutil.copyfile(_SCRIPT_SOURCE, bundle / SCRIPT)
        if (bundle / FOLDER).exists():
            (bundle / FOLDER).rename(Path(scratch, "earlier"))
        draft.rename(bundle / FOLDER)
    return bundle / SCRIPT


def _download(python: str, version: str, machine: str, folder: Path, scratch: Path) -> None:
    """pip runs in the target's Python, since it judges a requirement's marker by the Python that it runs in."""
    download = ["download", "--only-binary=:all:", "--dest", folder]
    run_program("pip", [sys.executable, "-m", "pip", *download, "--python-version", version, "pip"], _CHECK_INDEX)
    wheel = pack_own_wheel(scratch)  # The cache's copy may be unsigned, or lack the installer.
    # The target machine's glibc may be older than this one's, so take wheels for the oldest that torch runs on.
    platforms = [f"--platform=manylinux2014_{machine}", f"--platform=manylinux_2_17_{machine}"]
    run_program("pip", [*pip_in(folder, python), *download, *platforms, wheel], _CHECK_INDEX)
