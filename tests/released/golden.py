"""Comparing what today's code does with what release 0.1.0 did.

The files in `golden/` are never remade: a difference means that today's code has broken a promise. Edit one only for a
change that the changelog announces.

Additions are allowed: an object may have more keys than its golden one, and a list in `at_least` more items.
"""

import json
import re
import sys
from pathlib import Path

from released.site import EXAMPLES

GOLDEN = Path(__file__).with_name("golden")
_AT_LEAST = "<at least>"


def pinned(observe):
    """Makes a test of a function that takes a `Site` and returns what it saw there."""

    def test(site):
        golden = recorded(observe)
        found = list(differences(golden, _portable(observe(site), site)))
        assert not found, "\n".join(["Today's code differs from 0.1.0:", *found])

    return test


def recorded(observe):
    """What `observe` saw of 0.1.0."""
    topic, name = observe.__module__.rpartition("test_")[2], observe.__name__.removeprefix("test_")
    return json.loads((GOLDEN / topic / f"{name}.json").read_text())


def _places(site):
    return {"<site>": site.folder, "<python>": sys.executable, "<examples>": EXAMPLES}


def _portable(value, site):
    text = json.dumps(value)
    for name, place in _places(site).items():
        text = text.replace(str(place), name)
    return json.loads(text)


def placed(text, site):
    """A recorded text, as if it had been written at this site."""
    for name, place in _places(site).items():
        text = text.replace(name, str(place))
    return text


def at_least(items):
    """A list that may grow, in any order."""
    return {_AT_LEAST: list(items)}


def masked(value, *keys):
    """With `<text>` for the texts under these keys, which may be reworded or depend on the machine."""
    if isinstance(value, list):
        return [masked(item, *keys) for item in value]
    if isinstance(value, dict):
        return {key: _mask(item) if key in keys else masked(item, *keys) for key, item in value.items()}
    return value


def _mask(value):
    if isinstance(value, list):
        return [_mask(item) for item in value]
    if isinstance(value, dict):
        return {key: _mask(item) for key, item in value.items()}
    return "<text>" if value and isinstance(value, str) else value


def audit_events(file):
    """With a stand-in for each value that depends on the machine."""
    events = [json.loads(line) for line in file.read_text().splitlines()]
    for event in events:
        event |= {"time": re.sub(r"\d", "0", event["time"])} | {
            key: type(event[key]).__name__ for key in ("uid", "pid")
        }
    return masked(events, "host", "message")


def differences(golden, found, where=""):
    if type(golden) is not type(found):
        yield f"{where}: was {golden!r}, is {found!r}"
    elif isinstance(golden, dict) and _AT_LEAST in golden:
        for item in golden[_AT_LEAST]:
            if all(any(differences(item, other)) for other in found[_AT_LEAST]):
                yield f"{where}: {item!r} is not among {found[_AT_LEAST]!r}"
    elif isinstance(golden, dict):
        for key, item in golden.items():
            yield from differences(item, found[key], f"{where}/{key}") if key in found else [f"{where}/{key}: is gone"]
    elif isinstance(golden, list) and len(golden) == len(found):
        for number, pair in enumerate(zip(golden, found, strict=True)):
            yield from differences(*pair, f"{where}/{number}")
    elif golden != found:
        yield f"{where}: was {golden!r}, is {found!r}"
