"""Every command, flag and exit status of 0.1.0. The golden files are never remade."""

import json
import sys

from released.golden import at_least, pinned

# Catches the command that the console script runs, and asks click to describe it.
_DESCRIBE = """
import json, click
from importlib.metadata import entry_points

def describe(command, *arguments, **options):
    print(json.dumps(command.to_info_dict(click.Context(command, **command.context_settings)), default=str))

click.Command.main = describe
entry_points(group="console_scripts")["dsprebuild"].load()()
"""


def _parameter(info):
    """What it allows. What it forbids is left out, since a later release may allow that too."""
    kind = info["type"]
    allows = {"values": 0 if info.get("is_flag") else info["nargs"], "default": info["default"] or None}
    allows |= {"repeats": True} if info["multiple"] else {}
    allows |= {} if info["required"] else {"optional": True}
    allows |= {"min": kind["min"], "max": kind["max"]} if "min" in kind else {}
    if "choices" in kind:
        allows |= {"choices": at_least(kind["choices"]), "case_sensitive": kind["case_sensitive"]}
    return allows


def _commands(name, info):
    options = [each for each in info["params"] if each["param_type_name"] == "option"]
    arguments = [each for each in info["params"] if each not in options]
    described = {f"argument {number}": _parameter(each) for number, each in enumerate(arguments, 1)}
    for option in options:
        for flag in option["opts"]:
            described[flag] = _parameter(option)
            if not flag.startswith("--"):
                described[flag]["short for"] = at_least(long for long in option["opts"] if long != flag)
    yield name, described
    for word, command in info.get("commands", {}).items():
        yield from _commands(f"{name} {word}", command)


@pinned
def test_commands_and_flags(site):
    process = site.execute(sys.executable, "-c", _DESCRIBE)
    assert process.stdout, process.stderr
    return dict(_commands("dsprebuild", json.loads(process.stdout)))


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
