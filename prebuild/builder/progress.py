"""This module shows the plan and the progress, with a bar on a terminal and with plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable

from ..messages import say
from ..text import table
from .plan import Build, Plan

Step = Callable[[int, int, str], None]  # It is given the number of finished steps, their total, and a label.


def plan_table(plan: Plan) -> str:
    rows = [(build.op, build.hardware, _work(build)) for build in plan.builds]
    rows += [(each.artifact.op, each.artifact.manifest.requirements.hardware, "in the cache") for each in plan.cached]
    return table(sorted(rows), indent="  ")


def _work(build: Build) -> str:
    mends = [f"mend: {defect.name}" for defect in build.recipe.mends]
    return "; ".join(["republish" if build.reused else "compile", *mends])


@contextmanager
def showing_progress() -> Iterator[Step]:
    if not sys.stderr.isatty():
        started = time.monotonic()
        yield lambda done, total, label: say(f"[{done}/{total}] {time.monotonic() - started:.0f} s: {label}")
        return
    from rich import console, progress

    columns = (
        progress.TimeElapsedColumn(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("compiling", total=None)
        yield lambda done, total, label: bar.update(task, completed=done, total=total, description=label)
