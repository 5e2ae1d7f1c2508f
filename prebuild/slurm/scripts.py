"""Slurm runs these shell scripts, which behave well even when Python is missing, broken or on a dead mount."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import UsageError
from ..files import write_public_file
from ..messages import say

PROLOG = "dsprebuild-prolog"
TASK_PROLOG = "dsprebuild-task-prolog"
PROLOG_SECONDS = 10
TASK_PROLOG_SECONDS = 60

_HEADER = "#!/bin/sh\n# Written by `dsprebuild slurm setup` (format 1). Run that again to change it.\n"
_SIGNATURE = _HEADER.partition("(")[0].encode()
_CHAINS = "# Chains: "
_SPARE_SECONDS = 3  # for Python to start and to tidy up
_LOG_SECONDS = 2

_PROLOG = """
# Slurm drains a node whose prolog fails or hangs, so nothing below may do either.
# The shell's own >> would follow a link, and hang on a dead mount.
cd /
umask 022
{env} -i SLURMD_NODENAME="$SLURMD_NODENAME" SLURM_JOB_ID="$SLURM_JOB_ID" \\
    {timeout} -s KILL {seconds} {command} </dev/null >/dev/null 2>&1 ||
    echo "$SLURMD_NODENAME job $SLURM_JOB_ID: dsprebuild ended with status $?" |
    {timeout} -s KILL {log_seconds} {dd} of={log} oflag=append,nofollow,nonblock conv=notrunc >/dev/null 2>&1
exit 0
"""

_TASK_PROLOG = """
has() {{
    for file in "${{python%/bin/*}}"/lib*/python3*/*-packages/$1; do [ -e "$file" ] && return 0; done
    return 1
}}

stage() {{
    lines=$({timeout} -s KILL {seconds} "$@" -m dsprebuild slurm task-prolog --python "$python"{options})
    status=$?
    [ -z "$lines" ] || printf '%s\\n' "$lines"{verdict}
}}

python={python}
if has 'torch*' && has dsprebuild_hook.pth; then
    stage "$python" -I{otherwise}
fi
{ending}
"""
# Only Python itself can tell what lies behind a pyenv shim or a layered environment. A whole site's jobs
# should not pay for that, so it is asked only for a user's own.
_OTHERWISE = """
elif [ -n "$python" ]; then
    stage {own_python}"""
_VERDICT = """
    if [ $status = 1 ]; then
        echo 'print dsprebuild: Stopping the job, because its task prolog was set up with --require.'
        exit 1
    fi"""


def prolog_script(prefixes: Sequence[Path], config: Path, log: Path, existing: Path | None) -> str:
    """The site's own prolog comes first, since it may mount the store's disk, and its failure stands."""
    options = [word for prefix in prefixes for word in ("--env", prefix)] + ["--config", config, "--log", log]
    command = _words(sys.executable, "-I", "-m", "dsprebuild", "slurm", "prolog", *options)
    first = f'\n{_words(existing)} "$@" || exit\n' if existing else ""
    fields = {"env": _tool("env"), "timeout": _tool("timeout"), "seconds": PROLOG_SECONDS + _SPARE_SECONDS}
    fields.update({"dd": _tool("dd"), "log": _words(log), "log_seconds": _LOG_SECONDS})
    return _header(existing) + first + _PROLOG.format(command=command, **fields)


def task_prolog_script(
    prefix: Path | None, ops: str | None, must_hit: bool, existing: Path | None, *, is_users: bool
) -> str:
    """The site's own task prolog comes last, so that its exports win and its status is the script's."""
    options = [*(["--ops", ops] if ops else []), *(["--require"] if must_hit else [])]
    return _header(existing) + _TASK_PROLOG.format(
        python=_words(prefix / "bin/python") if prefix else "$(command -v python || command -v python3)",
        timeout=_tool("timeout"),
        seconds=TASK_PROLOG_SECONDS + _SPARE_SECONDS,
        options=f" {_words(*options)}".rstrip(),
        otherwise=_OTHERWISE.format(own_python=_words(sys.executable)) if is_users else "",
        verdict=_VERDICT if must_hit else "",
        ending=f'exec {_words(existing)} "$@"' if existing else "exit 0",
    )


def _header(existing: Path | None) -> str:
    return _HEADER + (f"{_CHAINS}{json.dumps(str(existing))}\n" if existing else "")


def script_to_chain(ours: Path, named: Path | None, drop_existing: bool) -> Path | None:
    """Return the site's own script that ours is to run, which by default is the one that it runs today.

    slurm.conf names only our script, so one that we forgot would never run again. One that cannot run drains nodes.
    """
    existing = named if named or drop_existing else _chained_by(ours)
    if existing and not os.access(existing, os.X_OK):
        raise UsageError(f"{existing} is not executable.", fix="Name the site's own script, or use --drop-existing.")
    if existing and _is_ours(existing):
        raise UsageError(f"{existing} is dsprebuild's own script.", fix="Name the site's, or leave the option out.")
    if existing and not named:
        say(f"{ours.name} still runs {existing}. To stop that, use --drop-existing.")
    return existing and existing.absolute()


def _chained_by(script: Path) -> Path | None:
    text = script.read_text(errors="replace") if script.is_file() and _is_ours(script) else ""
    found = re.search(f"(?m)^{_CHAINS}(.*)", text)
    try:
        return Path(json.loads(found[1])) if found else None
    except (TypeError, ValueError):
        raise UsageError(f"{script} was edited.", fix="Name the site's scripts again, with --drop-existing.") from None


def write_scripts(scripts: dict[Path, str]) -> None:
    """Write each script by rename, since a job may be starting. A file that is not ours is never replaced."""
    for file in scripts:
        if file.exists() and not _is_ours(file):
            raise UsageError(f"{file} exists, and `setup` did not write it.", fix="Move it, or choose another folder.")
    for file, text in scripts.items():
        write_public_file(file, os.fsencode(text), 0o755)


def _is_ours(script: Path) -> bool:
    with script.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def _tool(name: str) -> str:
    """Return a tool's full path. A prolog has no PATH, and that of whoever runs `setup` may lead anywhere."""
    if not (path := shutil.which(name, path="/usr/bin:/bin")):
        raise UsageError(f"The scripts need /usr/bin/{name}.", fix="Install coreutils.")
    return path


def _words(*words: object) -> str:
    return shlex.join(map(str, words))
