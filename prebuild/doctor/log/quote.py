"""Makes a line of someone's log safe to print, and to paste into a bug report."""

import re

_BEFORE, _AFTER = 200, 400

# More is read than is shown, because a secret is recognised by the name before it, which clipping could cut off.
_READ = 4000

# Any argument of a job may be a secret, so the command lines that launchers, shells and misses print go whole.
_COMMAND_LINES = re.compile(
    r"^.+(?= exits with return code| died with <Signals)"
    r"|(?P<lead> --record -- "
    r"|\d+ (?:Illegal instruction|Segmentation fault|Bus error|Aborted|Killed)(?: *\(core dumped\))? +(?=[^\s(])).+"
)

_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^\s/]+(?=@)",
        r"(\b(?:bearer|authorization\W{1,4}basic) +)[\w.~+/=-]+",
        r"((?:token|secret|passw(?:or)?d|credentials?|signature|\bsig|(?:api|access|secret|private)[_-]?key"
        r"(?:_id)?)\\?['\"]? ?[=:] ?)(?:'[^']*'|\"[^\"]*\"|[^\s&]+)",
        r"(--[\w-]{0,30}(?:token|secret|password|api[_-]key)['\",]* +)\S+",
        r"()\b(?:(?:hf|gh[pousr])_[a-z0-9]{20,}|(?:github_pat_|glpat-|sk-|xox[abp]-)[\w-]{20,})",
        r"()\b(?:A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{10,}\.[\w.-]+)",
    )
]


def excerpt(before: bytes, rest: bytes) -> str:
    """Return a line, which is given in two parts, clipped around the point where they meet."""
    head, tail = _printable(before[-_READ:]).lstrip(), _printable(rest[:_READ]).rstrip()
    line = _redact(_COMMAND_LINES.sub(r"\g<lead>COMMAND", head + tail))
    point = min(len(_redact(head)), len(line))
    start, end = max(point - _BEFORE, 0), point + _AFTER
    opening = "..." if start > 0 else ""
    closing = "..." if end < len(line) else ""
    return f"{opening}{line[start:end]}{closing}".strip()


def _printable(text: bytes) -> str:
    decoded = re.sub(r"\s", " ", text.decode(errors="replace"))
    return "".join(filter(str.isprintable, decoded))


def _redact(text: str) -> str:
    for secret in _SECRETS:
        text = secret.sub(r"\1***", text)
    return text
