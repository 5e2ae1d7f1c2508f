"""Two tools of the standard library, in forms that suit the hook, which runs in every rank."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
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

    class _WithFields(type):
        def __new__(cls, name, bases, namespace):
            if fields := tuple(namespace.get("__annotations__", ())):
                defaults = {field: namespace[field] for field in fields if field in namespace}
                getters = {field: property(itemgetter(number)) for number, field in enumerate(fields)}
                namespace.update(getters, _fields=fields, _field_defaults=defaults, __slots__=())
            return super().__new__(cls, name, bases, namespace)

    class NamedTuple(tuple, metaclass=_WithFields):
        """This is `typing.NamedTuple` without the code that it compiles for each class, at every import."""

        __slots__ = ()

        def __new__(cls, *values, **named):
            fields, defaults = cls._fields, cls._field_defaults
            if len(values) == len(fields) and not named:
                return tuple.__new__(cls, values)
            if named and tuple(named) == fields[len(values) :]:  # A listing makes a million values in these two ways.
                return tuple.__new__(cls, (*values, *named.values()))
            for field in fields[len(values) :]:
                if field in named:
                    values += (named.pop(field),)
                elif field in defaults:
                    values += (defaults[field],)
            if named or len(values) != len(fields):
                raise TypeError(f"{cls.__name__} takes each of {', '.join(fields)} once.")
            return tuple.__new__(cls, values)

        def _asdict(self):
            return dict(zip(self._fields, self))

        def _replace(self, **changes):
            values = tuple.__new__(type(self), map(changes.pop, self._fields, self))
            if changes:
                raise TypeError(f"{type(self).__name__} has no field {min(changes)}.")
            return values

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            return f"{type(self).__name__}({', '.join(map('{}={!r}'.format, self._fields, self))})"
