"""Two tools of the standard library, in forms that suit the hook, which runs in every rank."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """This is `functools.cached_property` without the lock that it holds before Python 3.12.

    A child that is forked while another thread computes the value would wait for that lock for ever.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


if TYPE_CHECKING:
    from typing import NamedTuple as NamedTuple
else:

    class _MakeNamedTuple(type):
        """`typing.NamedTuple` compiles each field's annotation, which would take a fifth of a warm load."""

        def __new__(cls, name, bases, namespace):
            fields = namespace["__annotations__"]
            defaults = [namespace.pop(field) for field in fields if field in namespace]
            made = namedtuple(name, fields, defaults=defaults)
            for key, value in namespace.items():
                setattr(made, key, value)
            return made

    NamedTuple = type.__new__(_MakeNamedTuple, "NamedTuple", (), {})
