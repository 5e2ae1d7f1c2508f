"""The reference pages agree with the code. Run this file as a script to rewrite the commands' page from `--help`."""

import inspect
import re
import shlex
from collections import Counter
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from dsprebuild import errors
from dsprebuild.cli import dsprebuild
from dsprebuild.settings import PARSERS, merge_settings

ROOT = Path(__file__).resolve().parents[2]
COMMANDS_PAGE = ROOT / "docs/reference/commands.md"
REWRITE = "python tests/docs/test_reference.py"


def commands(command=dsprebuild, name="dsprebuild", parent=None):
    """Yield a context for each command that `--help` lists."""
    context = click.Context(command, parent, name, terminal_width=110, **command.context_settings)
    yield context
    for child_name in command.list_commands(context) if isinstance(command, click.Group) else ():
        if not (child := command.get_command(context, child_name)).hidden:
            yield from commands(child, child_name, context)


def options(context):
    """--help is left out, since click keeps the spelling of whichever context first asked for it."""
    flags = [each for each in context.command.params if isinstance(each, click.Option)]
    return [row for flag in flags if (row := flag.get_help_record(context))]


def flag_of(row):
    return re.search(r"--[\w-]+", row[0])[0]


def block(title, text, rows):
    formatter = click.HelpFormatter(width=110)
    for paragraph in text:
        formatter.write_text(paragraph)
        formatter.write_paragraph()
    if rows:
        formatter.write_dl(rows)
    return f"\n## {title}\n\n```text\n{formatter.getvalue().strip()}\n```\n"


def commands_page():
    """Return the commands' help without its examples. An option that several commands share is described once."""
    written, mark, _ = COMMANDS_PAGE.read_text(encoding="utf-8").partition(f"{REWRITE} -->\n")
    leaves = [each for each in commands() if not isinstance(each.command, click.Group)]
    uses = Counter(row for each in leaves for row in options(each))
    shared = {}
    for row, count in uses.most_common():
        if count > 1:
            shared.setdefault(flag_of(row), row)
    sections = [block("Shared options", [], sorted(shared.values(), key=flag_of))]
    for each in leaves:
        arguments = [piece for piece in each.command.collect_usage_pieces(each) if piece != "[OPTIONS]"]
        usage = " ".join([each.command_path, *arguments])
        text = inspect.cleandoc(each.command.help).partition("\b")[0].strip().split("\n\n")
        flags = [flag_of(row) for row in options(each) if row in shared.values()]
        text += [f"Shared options: {' '.join(flags)}"] if flags else []
        own = [row for row in options(each) if row not in shared.values()]
        sections.append(block(f"`{usage}`", text, own))
    return written + mark + "".join(sections)


def rows(page, heading):
    """Return the other cells of each row in a section's table, by the name in its first cell."""
    section = (ROOT / "docs/reference" / page).read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    return {name: rest.split(" | ") for name, rest in re.findall(r"(?m)^\| `(\w+)` \| (.*) \|$", section)}


def test_the_commands_page_is_what_help_prints():
    assert COMMANDS_PAGE.read_text(encoding="utf-8") == commands_page(), f"Run `{REWRITE}`."


@pytest.mark.parametrize("group", [[], ["slurm"]])
def test_help_gives_each_command_with_its_whole_summary(group):
    shown = " ".join(CliRunner().invoke(dsprebuild, [*group, "--help"], terminal_width=60).output.split())
    listed = [each for each in commands() if each.parent and each.parent.command_path.split()[1:] == group]
    assert listed
    for each in listed:
        summary = re.match(r".*?\.(?= |$)", " ".join(each.command.help.split()))[0]
        assert f" {each.info_name} {summary}" in shown


def test_help_groups_the_commands_by_task():
    sections = CliRunner().invoke(dsprebuild, ["--help"]).output.partition("--help")[2].split("\n\n")[1:]
    groups = [re.findall(r"(?m)^  (\w+)  ", section) for section in sections]
    assert groups[0] == ["fix", "doctor"]
    assert sorted(name for group in groups for name in group) == sorted(
        dsprebuild.list_commands(click.Context(dsprebuild))
    )


def test_every_example_uses_commands_and_flags_that_exist():
    flags = {
        each.command_path: {flag for option in each.command.params for flag in option.opts} | {"--help"}
        for each in commands()
    }
    examples = [
        shlex.split(example.partition(" -- ")[0])
        for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
        for block in re.findall(r"(?s)```(?:sh|console|dockerfile)\n(.*?)```", page.read_text(encoding="utf-8"))
        for example in re.findall(r"(?m)(?:^|^\$ |bin/|&& |RUN |=\S+ )(dsprebuild [^#>|&)\\\n]*)", block)
    ]
    assert examples
    for words in examples:
        command = " ".join(words[:3] if words[1:2] == ["slurm"] else words[:2])
        assert {word for word in words if word.startswith("-")} <= flags[command], words


def test_the_settings_page_has_every_setting_with_its_default(monkeypatch):
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    defaults = merge_settings({}, {}, [])
    table = rows("settings.md", "All settings")
    assert sorted(table) == sorted(PARSERS)
    for name, (_, shown) in table.items():
        documented = PARSERS[name](shown.strip("`"), Path()) if shown.startswith("`") else None
        assert (documented or None) == (getattr(defaults, name) or None), name


def test_the_errors_page_has_every_error():
    classes = [kind.__name__ for kind in errors.DsprebuildError.__subclasses__() if kind.__module__ == errors.__name__]
    assert sorted(rows("errors.md", "dsprebuild's own errors")) == sorted(classes)


if __name__ == "__main__":
    COMMANDS_PAGE.write_text(commands_page(), encoding="utf-8")
