"""The options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Callable, TypeVar

import click

from ..accelerators import ACCELERATORS
from ..errors import UsageError
from ..slurm.commands import parse_options

Command = TypeVar("Command", bound=Callable[..., Any])


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


# These check nothing. They make shells complete file names.
LOCATION = click.Path(readable=False)
PATH = click.Path(readable=False, path_type=Path)

python = click.option(
    "--python", type=LOCATION, help="The training environment's Python. Default: our own, else the active one."
)
described = together(
    click.option(
        "--requirements",
        metavar="FILE",
        type=PATH,
        help="In place of --python: an environment that is not here, as `pip freeze` or uv.lock lists it.",
    ),
    click.option("--python-version", metavar="X.Y", help="That environment's Python. Default: our own."),
    click.option("--machine", metavar="TYPE", help="That environment's machine: x86_64 or aarch64. Default: this one."),
)
cache = click.option(
    "--cache", metavar="LOCATION", type=LOCATION, help="A directory, or a file://, s3:// or http(s):// URL."
)
store = click.option("--store", metavar="DIR", type=LOCATION, help="Where this node keeps unpacked ops.")
toolchain = click.option(
    "--toolchain",
    type=click.Choice(["auto", "system", "managed"], case_sensitive=False),
    default="auto",
    help="system never downloads, and honours CUDA_HOME and CXX. managed installs from conda-forge.",
)
executor = together(
    click.option("-j", "--jobs", type=click.IntRange(1), help="Compilers at once. Default: by cores and memory."),
    click.option(
        "--executor",
        type=click.Choice(["local", "slurm"], case_sensitive=False),
        default="local",
        help="slurm compiles in a job array, with an array task for each op, or for a few of a package's files.",
    ),
    click.option(
        "--sbatch", metavar="NAME=VALUE", multiple=True, help="An option for that array, such as partition=cpu."
    ),
)
log = click.option(
    "--log", type=click.File("rb"), multiple=True, help="A failed job's output. Use - for standard input."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
ops = together(
    click.option("--ops", metavar="LIST", multiple=True, help="Op names such as fused_adam,cpu_adam, or all."),
    click.option(
        "--from-config",
        metavar="FILE",
        type=LOCATION,
        multiple=True,
        help="Take the ops that this DeepSpeed configuration, trainer's file or launch script needs.",
    ),
    click.option(
        "--accelerator",
        type=click.Choice(ACCELERATORS, case_sensitive=False),
        help="Default: DS_ACCELERATOR, else cuda for a CUDA torch.",
    ),
)
packages = click.option(
    "--package",
    metavar="SPEC",
    multiple=True,
    help="A package that compiles in setup.py: a requirement, folder, archive or git address, after any NAME=VALUE.",
)
hardware = together(
    click.option("--arch", metavar="LIST", multiple=True, help="GPU archs, quoted: '7.0;8.0', A100, 9.0a, 12.0+PTX."),
    click.option("--cpu", metavar="LIST", multiple=True, help="CPU levels, such as x86-64-v3,x86-64-v4 or neon,sve."),
    click.option("--mixed", is_flag=True, help="The archs sit together in one node."),
)
filters = together(
    click.option("--python", type=LOCATION, help="Only the builds for this Python's environment."),
    click.option("--ops", metavar="LIST", multiple=True, help="Only these ops, such as fused_adam,cpu_adam."),
)


def refuse(given: Mapping[str, object], why: str, *, but: Collection[str] = ()) -> None:
    """Raise if the user has given one of these options. `why` is the rest of a sentence that starts with its name."""
    for name, value in given.items():
        if value and name not in but:
            raise UsageError(f"--{name.replace('_', '-')} {why}.", fix="Leave it out.")


def public_url_of(text: str | None) -> str | None:
    if text and not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s@?#]*)?", text):
        raise UsageError("--public-url must look like https://ops.example.org/PATH, with no password or query.")
    return text and text.rstrip("/")


def sbatch_options_of(executor: str, sbatch: tuple[str, ...]) -> dict[str, str] | None:
    """Return the job array's options, or None if the compiling is to happen here."""
    if sbatch and executor != "slurm":
        raise UsageError("--sbatch is for builds on the cluster.", fix="Add --executor slurm.")
    return parse_options(sbatch) if executor == "slurm" else None
