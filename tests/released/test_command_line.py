"""The released commands, flags and exit statuses. The golden files are never remade."""

import click

from dsprebuild.cli import dsprebuild
from released.golden import GOLDEN, at_least, pinned


def _flags(name, info):
    yield from ((name, flag) for parameter in info["params"] for flag in parameter["opts"])
    for word, command in info.get("commands", {}).items():
        yield from _flags(f"{name} {word}", command)


def test_every_released_flag_is_still_there():
    lines = (line.split(":") for line in (GOLDEN / "command_line/flags.txt").read_text().splitlines())
    released = {(command, flag) for command, flags in lines for flag in flags.split()}
    info = dsprebuild.to_info_dict(click.Context(dsprebuild, **dsprebuild.context_settings))
    assert released and released - set(_flags("dsprebuild", info)) == set()


@pinned
def test_exit_statuses(site):
    """Those of the commands that report are with their JSON."""
    site.write("newer/dsprebuild.json", '{"format": 99}')
    site.write("corrupt/dsprebuild.json", "{")
    site.write("key", "")
    python = f"--python {site.environment.name}"
    commands = [
        "-h",
        "no-such-command",
        "list --no-such-flag",
        "list --cache nowhere",
        "list --cache newer",
        "list --cache corrupt",
        "list --cache ftp://localhost/ops",
        "verify --cache nowhere",
        "verify --run --repair",
        "status --python nowhere",
        f"status {python} --ops no_such_op",
        f"status {python} --arch no-such-gpu",
        f"pin {python} --ops quantizer",
        f"build {python}",
        f"build {python} --arch 12.0",
        "revoke ffff",
        "revoke not-an-id",
        "keygen key",
        "doctor --log nowhere",
    ]
    return {command: site.run(*command.split()).returncode for command in commands}


def test_it_runs_as_a_module_and_tells_its_version(site):
    process = site.execute(site.python, "-m", "dsprebuild", "--version")
    assert process.stdout.startswith("dsprebuild, version ")


@pinned
def test_output_that_scripts_read(site):
    return {
        "pin": site.run("pin", "--python", site.python).stdout.splitlines(),
        "init": site.run("init", "--python", site.python, "--cache", site.cache).stdout,
    }


@pinned
def test_the_extras(site):
    code = "from importlib.metadata import metadata; print(*metadata('dsprebuild').get_all('Provides-Extra'))"
    return at_least(site.job(code).stdout.split())
