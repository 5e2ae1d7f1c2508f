"""`slurm setup` writes the scripts, and says how to make Slurm run them. It never edits Slurm's own files."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError
from ..messages import say
from ..settings import Settings
from . import scripts
from .prolog import open_to_others, site_settings

_PROLOG_ADVICE = """\
Add the Prolog line below to slurm.conf, then run `scontrol reconfigure`. If slurm.conf already has
  one Prolog script: run this again with --existing-prolog FILE, and then replace its line;
  several Prolog lines: keep them, and add this one;
  a pattern such as Prolog=/etc/slurm/prolog.d/*: keep it, add no line, and link the script there on every node:
    ln -s {prolog} /etc/slurm/prolog.d/00-dsprebuild"""
_TASK_PROLOG_ADVICE = """\
Slurm runs a task prolog inside each Pyxis container, and ends every job whose container lacks the script.
If the site has Pyxis, first put this into /etc/enroot/mounts.d/50-dsprebuild.fstab on every node:
{mounts}
Slurm 24.11 has also needed its own libraries in the container, so try one container job before all nodes get it.
Then add the TaskProlog line below. If slurm.conf already names another task prolog, run this again with
--existing-task-prolog FILE, and then replace its line."""
_TASK_PROLOG_NOTE = """\
{task} is up to date too. Slurm needs no line for it; if slurm.conf has one, or you want
one, run this again with --task-prolog to see the mount that Pyxis containers then need."""


class Setup(NamedTuple):
    folder: Path
    prefixes: Sequence[Path]  # the environments, as absolute paths
    ops: str | None  # None for all that were built
    must_hit: bool
    existing_task_prolog: Path | None
    drop_existing: bool

    def script(self, name: str) -> Path:
        return Path(os.path.abspath(self.folder / name))


def set_up_for_user(setup: Setup) -> str:
    """Write a task prolog, and return the start of the `srun` command that uses it."""
    task, prefix = setup.script(scripts.TASK_PROLOG), setup.prefixes[0] if setup.prefixes else None
    chained = scripts.script_to_chain(task, setup.existing_task_prolog, setup.drop_existing)
    scripts.write_scripts({task: scripts.task_prolog_script(prefix, setup.ops, setup.must_hit, chained, is_users=True)})
    mounts = shlex.quote(",".join(f"{file}:{file}:ro" for file in (task, chained) if file))
    say(f"A task prolog runs inside a Pyxis container. With --container-image, add --container-mounts={mounts}")
    return shlex.join(["srun", f"--task-prolog={task}"])


def set_up_for_site(
    setup: Setup, config: Path, log: Path, existing_prolog: Path | None, *, wants_task_prolog: bool
) -> list[tuple[str, str]]:
    """Write both scripts, since slurm.conf may name either. Return each piece of advice with its line, if any."""
    prolog, task = setup.script(scripts.PROLOG), setup.script(scripts.TASK_PROLOG)
    after_task = scripts.script_to_chain(task, setup.existing_task_prolog, setup.drop_existing)
    settings = site_settings(config)
    before_prolog = scripts.script_to_chain(prolog, existing_prolog, setup.drop_existing)
    prolog_line, task_line = _conf_line("Prolog", prolog), _conf_line("TaskProlog", task)
    scripts.write_scripts(
        {
            task: scripts.task_prolog_script(None, setup.ops, setup.must_hit, after_task, is_users=False),
            prolog: scripts.prolog_script(setup.prefixes, config, log, before_prolog),
        }
    )
    _warn_of_risks([prolog, before_prolog, task, after_task], config, log, settings)
    first = _PROLOG_ADVICE.format(prolog=prolog), prolog_line
    if not (wants_task_prolog or setup.must_hit or setup.ops is not None or setup.existing_task_prolog):
        return [first, (_TASK_PROLOG_NOTE.format(task=task), "")]
    mounts = "\n".join(f"    {_enroot_mount(file)}" for file in (task, after_task) if file)
    return [first, (_TASK_PROLOG_ADVICE.format(mounts=mounts), task_line)]


def _conf_line(name: str, script: Path) -> str:
    if not re.fullmatch(r"[\w/.+@-]+", str(script)):
        raise UsageError(
            f"slurm.conf gives some characters of {str(script)!r} a meaning.", fix="Choose a plainer folder."
        )
    return f"{name}={script}"


def _enroot_mount(script: Path) -> str:
    """Return the fstab line that shows the script at the same path in every enroot container."""
    path = re.sub(r"[ \t\n\\]", lambda found: f"\\{ord(found[0]):03o}", str(script))
    return f"{path} {path} none x-create=file,bind,ro,nosuid,nodev"


def _warn_of_risks(files: Iterable[Path | None], config: Path, log: Path, settings: Settings) -> None:
    """Name whatever the prolog would rely on that is missing, or that a user could change to become root."""
    data = [config, *settings.trusted_keys, log, log.parent, settings.site_store]
    for path in open_to_others([*filter(None, files), *code_that_root_runs(), *data]):
        say(f"Warning: a user other than root can change {path}, and root will rely on it. Make it root's alone.")
    if not log.parent.is_dir():
        say(f"Warning: {log.parent} does not exist. Make it on every node, or the prolog logs nothing.")


def code_that_root_runs() -> list[Path]:
    """Return our Python, its libraries, and dsprebuild's own files."""
    package = Path(__file__).parent.parent
    folders = [Path(entry) for entry in sys.path[1:] if os.path.isdir(entry)]  # `-I` leaves out the first.
    startup = [file for folder in folders for kind in ("*.pth", "*.start") for file in folder.glob(kind)]
    return [Path(sys.executable), *folders, *startup, *package.rglob("*.py")]
