"""What several commands print. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

from ..messages import say
from ..node.environment import Environment


def warn_of_missing_hook(environment: Environment) -> None:
    if problem := environment.hook_problem:
        say(f"Warning: {problem}")


def finish(problems: list[str]) -> None:
    """End the command, with 1 if there were problems."""
    for problem in problems:
        say(f"Error: {problem}")
    raise SystemExit(bool(problems))
