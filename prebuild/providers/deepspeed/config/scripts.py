"""Finds the configurations that a launch script names. The script is only read as text, and never run."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".pbs", ".lsf", ".job")
_DATA_SUFFIXES = (".json", ".hjson", ".yaml", ".yml")
MAX_CHARACTERS = 65_536
_MAX_VALUES = 16  # One word may stand for this many texts, since each branch of a script may set its variables.
_MAX_STEPS = 100
_MAX_WORD = 4096

_VARIABLE = r"\$\{(?P<braced>\w+)(?::?[-=](?P<default>[^{}\n]{0,300}))?\}|\$(?P<bare>\w+)"
_WORD = r"""(?:"[^"\n]{0,999}"|'[^'\n]{0,999}'|\$\([^()\n]{0,300}\)|[^\s"';&|<>()])+"""
_ASSIGNMENT = re.compile(rf"(?<![^\s;(])(\w+)=({_WORD})")
_HERE_DOCUMENT = re.compile(r"""(?m)^[ \t]*cat\b(?P<head>.{0,300}?<<-? *["']?(?P<end>\w+).{0,300})\n""")
_COMMENT = re.compile(r"(?m)(?<!\S)#.*")
# These are the usual ways to say "the script's folder" and "the folder where the job starts".
_OWN_FOLDER = r"""\$\(dirname (?:-- )?"?(?:\$0|\$\{0\}|\$\{BASH_SOURCE(?:\[0\])?\})"?\)"""
_OWN_FOLDER = rf"""\$\( *cd (?:-- )?"?{_OWN_FOLDER}"?[^()\n]{{0,30}}?(?:&&|;) *pwd *\)|{_OWN_FOLDER}"""
_KNOWN = {"HOME": "~", "PWD": ".", "SLURM_SUBMIT_DIR": ".", "PBS_O_WORKDIR": "."}


def is_script(name: str, text: str) -> bool:
    suffix = Path(name).suffix.lower()
    has_signs = re.search(r"\A\s*#!|^#(?:SBATCH|PBS|BSUB)\b|^[^#\n]*\s--deepspeed", text, re.MULTILINE)
    return suffix in _SUFFIXES or (suffix not in _DATA_SUFFIXES and bool(has_signs))


class Script:
    def __init__(self, name: str, text: str) -> None:
        self._raw = text
        text = _COMMENT.sub("", text).replace("\\\n", " ").replace("$(pwd)", "$PWD")
        self._text = re.sub(_OWN_FOLDER, "$0_FOLDER", text)
        self._variables: dict[str, list[str]] = defaultdict(list)
        for variable, value in dict.fromkeys(_ASSIGNMENT.findall(self._text)):
            self._variables[variable].append(value)
        for variable, value in {**_KNOWN, "0_FOLDER": os.path.dirname(os.path.abspath(name))}.items():
            self._variables.setdefault(variable, [value])

    def has_flag(self, flag: str) -> bool:
        return f"--{flag}" in self._text

    def values_of(self, flag: str) -> list[str]:
        """Return each value that a flag may have. `flag` is a pattern. What only a run can tell keeps its `$`."""
        words = re.findall(rf"(?<![\w-])--{flag}(?:=|[ \t]+)(?!-)({_WORD})", self._text)
        return list(dict.fromkeys(text for word in dict.fromkeys(words) for text in self._expansions(word)))

    def yaml_files(self) -> list[str]:
        """Return the names of the YAML files among its words, which may be a trainer's or a launcher's."""
        words = [word.rpartition("=")[2] for word in re.findall(_WORD, self._text.replace('"', " "))]
        names = (text for word in dict.fromkeys(words) if ".y" in word for text in self._expansions(word))
        return list(dict.fromkeys(name for name in names if name.endswith((".yaml", ".yml"))))

    def folders(self) -> list[str]:
        """Return the folders that it changes to, the last one first."""
        words = re.findall(rf"(?m)^[ \t]*cd[ \t]+({_WORD})", self._text)
        return [text for word in reversed(words) for text in self._expansions(word)]

    def written_to(self, name: str) -> list[str]:
        """Return the texts that `cat <<END` writes to this file, with the variables that have one value filled in."""
        texts = []
        for start in list(_HERE_DOCUMENT.finditer(self._raw))[:_MAX_VALUES]:
            target = re.search(rf"> *({_WORD})", start["head"])
            if target and name in self._expansions(target[1]):
                body = re.split(rf"(?m)^[ \t]*{start['end']}[ \t]*$", self._raw[start.end() :])[0]
                texts.append(re.sub(_VARIABLE, self._only_value, body))
        return texts

    def _only_value(self, use: re.Match[str]) -> str:
        values = self._expansions(use[0])
        return values[0] if len(values) == 1 else use[0]

    def _expansions(self, word: str) -> list[str]:
        """Return the texts that a word may stand for, or the word as it is if that can't be told."""
        pending = [word]
        done: list[str] = []
        for _ in range(_MAX_STEPS):
            if not pending:
                return list(dict.fromkeys(done))
            text = re.sub("[\"']", "", pending.pop())
            uses = (use for use in re.finditer(_VARIABLE, text) if list(self._values(use)))
            if use := next(uses, None):
                pending += [text[: use.start()] + value + text[use.end() :] for value in self._values(use)]
            else:
                done.append(text)
            if len(done) + len(pending) > _MAX_VALUES or len(text) > _MAX_WORD:
                break
        return [word]

    def _values(self, use: re.Match[str]) -> Iterator[str]:
        """Yield what a variable may hold. `X=${X:-default}` gives its default, since X may come from outside."""
        name = use["braced"] or use["bare"]
        for value in self._variables.get(name, [])[: _MAX_VALUES + 1]:
            own = re.fullmatch(_VARIABLE, value.strip('"'))
            if not own or own["braced"] != name:
                yield value
            elif own["default"]:
                yield own["default"]
        if use["default"] and name not in self._variables:
            yield use["default"]
