"""Runs every rule over a log, in an amount of memory that does not grow with the log's size."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ...accelerators.arch import format_archs
from ...accelerators.cuda.archs import parse_archs
from ...backports import cache
from ...errors import UsageError
from .ops import OP_SHOWN_BY
from .pattern import Pattern, is_mention
from .rule import Role, Rule
from .rules import RULES
from .window import Quote, Window

_MAX_VARIANTS = 100


@dataclass
class Hit:
    """A rule's first match, and what its fields captured there and later."""

    rule: Rule
    file: str
    quote: Quote
    variants: list[dict[str, str]] = field(default_factory=list)
    last: dict[str, tuple[int, int]] = field(default_factory=dict)  # For each file, the last match's window and place.

    def is_followed_by(self, other: Hit) -> bool:
        """Tell whether the other rule matches after this one's last match, in each file where this one matches."""
        return all(other.last.get(file, ()) > place for file, place in self.last.items())

    def values(self, name: str) -> list[str]:
        return [variant[name] for variant in self.variants if name in variant]


def values(hits: Mapping[str, Hit], name: str, *rules: str) -> list[str]:
    """Return what a field captured in those of these rules that have a hit."""
    return [value for rule in rules if rule in hits for value in hits[rule].values(name)]


def scan(logs: Iterable[tuple[str, Iterable[Window]]]) -> dict[str, Hit]:
    """Return the hits by rule name. Each log is given as its file's name and its windows."""
    hits: dict[str, Hit] = {}
    for file, windows in logs:
        for number, window in enumerate(windows):
            for rule in RULES:
                for match in (matches := _distinct_matches(rule, window)):
                    _record(hits, rule, match, file, window)
                if matches and rule.name in hits:
                    _note_last(hits[rule.name], file, number, window)
    return hits


_pattern = cache(Pattern)


def _distinct_matches(rule: Rule, window: Window) -> list[re.Match[bytes]]:
    """Return only the first copy of each message, since a thousand ranks may print the same one."""
    distinct: dict[object, re.Match[bytes]] = {}
    for message in rule.messages:
        for match in _pattern(message).matches(window):
            key = (message, match.groups())
            if key not in distinct and not is_mention(match):
                distinct[key] = match
                if not match.groups():
                    break  # The message captures nothing, so all its copies are alike.
    return sorted(distinct.values(), key=lambda match: match.start())


def _record(hits: dict[str, Hit], rule: Rule, match: re.Match[bytes], file: str, window: Window) -> None:
    variant = _captured(rule, match)
    if variant is None:
        return
    if rule.name not in hits:
        hits[rule.name] = Hit(rule, file, window.quote(*match.span(), whole_message=rule.role is Role.OWN))
    variants = hits[rule.name].variants
    if variant not in variants and len(variants) < _MAX_VARIANTS:
        variants.append(variant)


def _note_last(hit: Hit, file: str, number: int, window: Window) -> None:
    place = max(_pattern(message).last_place(window) for message in hit.rule.messages)
    hit.last[file] = (number, place)
    if hit.rule.is_last_quoted:
        hit.file, hit.quote = file, window.quote(place, place + 1)


def _captured(rule: Rule, match: re.Match[bytes]) -> dict[str, str] | None:
    """Return the fields of a match, or None if it captured an arch that is not valid."""
    fields = {name: value.decode() for name, value in match.groupdict().items()}
    if op := rule.op or OP_SHOWN_BY.get(fields.pop("op_sign", "")):
        fields["op"] = op
    if "arch" in fields:
        try:
            fields["arch"] = format_archs(parse_archs(fields["arch"]))
        except UsageError:
            return None
    return fields
