"""Which ops people mean, and the order in which ops load."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import NamedTuple, TypeVar

from ..errors import UsageError
from ..text import split_list, suggestion

ALL = "all"
Op = TypeVar("Op", bound=Hashable)  # an op's name, or whatever stands for an op


def parse_ops(
    text: str, available: Collection[str], owner: str, is_recorded: Callable[[str], bool] = lambda _: False
) -> list[str]:
    """Read a list of op names. `owner` says whose ops `available` are. A recorded op is on no list."""
    names = [word.lower().replace("-", "_") for word in split_list(text)]
    if not names:
        raise UsageError("The list of ops is empty.", fix="Name some, as in --ops fused_adam,cpu_adam.")
    for name in names:
        if name != ALL and name not in available and not is_recorded(name):
            raise UsageError(f"{owner} has no op {name[:64]!r}.", fix=suggestion(name, available))
    return list(dict.fromkeys(names))


class OpChoice(NamedTuple):
    """The ops that a command is about."""

    names: tuple[str, ...] = ()
    named: frozenset[str] = frozenset()  # those asked for by name, which must work
    is_everything: bool = False

    @classmethod
    def of(cls, *names: str) -> OpChoice:
        return cls(tuple(dict.fromkeys(names)), frozenset(names))


def in_load_order(ops: Iterable[Op], prerequisites: Callable[[Op], Iterable[Op]]) -> list[Op]:
    """Return the ops with all that they load first, each once and after its prerequisites.

    `prerequisites` is asked once about each op: first about those given, in their order, then about the others.
    """
    queue, needs = list(ops), {}
    for op in queue:
        if op not in needs:
            needs[op] = list(prerequisites(op))
            queue += needs[op]

    def after_its_prerequisites(op: Op) -> list[Op]:
        return (
            [*(each for first in needs.pop(op) for each in after_its_prerequisites(first)), op] if op in needs else []
        )

    return [each for op in queue for each in after_its_prerequisites(op)]
