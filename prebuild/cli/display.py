"""A build's plan and progress: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..builder.plan import Plan, Refusal
from ..builder.progress import Progress
from .output import say, table

if TYPE_CHECKING:
    import rich.progress


def plan_table(plan: Plan) -> str:
    rows = [(part.op, part.hardware, "republish" if part.donor else "compile") for part in plan.parts]
    rows += [(each.artifact.op, each.artifact.manifest.requirements.hardware, "in the cache") for each in plan.cached]
    return table(sorted(rows), indent="  ")


def refusal_line(refusal: Refusal) -> str:
    return f"Cannot build {refusal.op}{refusal.hardware and f' for {refusal.hardware}'}: {refusal.reason}."


class Lines(Progress):
    def __init__(self, *, shows_plan: bool) -> None:
        self._shows_plan = shows_plan
        self._started = time.monotonic()

    def note(self, message: str) -> None:
        say(message)

    def planned(self, plan: Plan) -> None:
        if self._shows_plan and plan.parts:
            self.note("\n".join(["Plan:", plan_table(plan), *map(refusal_line, plan.refusals)]))

    def step(self, done: int, total: int, label: str) -> None:
        self.note(f"[{done}/{total}] {time.monotonic() - self._started:.0f} s: {label}")


class _Bar(Lines):
    def __init__(self, bar: "rich.progress.Progress", *, shows_plan: bool) -> None:
        super().__init__(shows_plan=shows_plan)
        self._bar = bar
        self._task = bar.add_task("working", total=None)

    def note(self, message: str) -> None:
        self._bar.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def step(self, done: int, total: int, label: str) -> None:
        self._bar.update(self._task, completed=done, total=total, description=label)


@contextmanager
def showing_progress(*, shows_plan: bool) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Lines(shows_plan=shows_plan)
        return
    from rich import console, progress

    columns = (
        progress.TimeElapsedColumn(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        yield _Bar(bar, shows_plan=shows_plan)
