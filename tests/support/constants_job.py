"""A job whose kernels read values that Triton's key leaves out. Its arguments are statements, which it runs in turn."""

import os
import sys
import types

import triton
import triton.language as tl
from triton_driver import Tensor, tell  # noqa: F401 - The statements call it.


class Options:
    def __init__(self, shift):
        self.shift = shift


OFFSET = tl.constexpr(5)
first, second = types.ModuleType("first"), types.ModuleType("second")
first.SIZE, second.SIZE, first.options = 2, 3, Options(7)
value = os.getpid()  # A function's own name hides it, so it is no constant.


@triton.jit
def offset(value, BY: tl.constexpr = OFFSET):
    return value + BY


@triton.jit
def scaled(value):
    return value * first.SIZE


@triton.jit
def reads_a_default(values):
    tl.store(values, offset(tl.load(values)))


@triton.jit
def reads_one_name_twice(values):
    tl.store(values, tl.load(values) * first.SIZE + second.SIZE)


@triton.jit
def reads_an_object(values):
    tl.store(values, tl.load(values) + first.options.shift)


@triton.jit
def is_given_a_function(values, FUNCTION: tl.constexpr):
    tl.store(values, FUNCTION(tl.load(values)))


@triton.jit
def hides_a_constant_later(values):
    OFFSET = OFFSET + 1  # noqa: F823 - Triton reads the global one until the function has its own.
    tl.store(values, OFFSET)


@tl.core.builtin
def size(_builder=None, _semantic=None):
    return tl.constexpr(first.SIZE)


@triton.jit
def calls_python(values):
    tl.store(values, size())


@triton.jit
def squares(values):
    places = values + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(places, tl.dot(tl.load(places), tl.load(places)))


def change():
    global OFFSET
    OFFSET = tl.constexpr(6)
    first.SIZE, second.SIZE, first.options = 3, 2, Options(8)


def run():
    for kernel in (reads_a_default, reads_one_name_twice, reads_an_object, hides_a_constant_later):
        kernel[(1,)](Tensor())
    if not triton.__version__.startswith(("3.1.", "3.2.")):  # Those refuse a function as an argument.
        is_given_a_function[(1,)](Tensor(), scaled)


def multiply():
    squares[(1,)](Tensor())
    if not triton.__version__.startswith(("3.1.", "3.2.")):  # Those refuse a built-in that is not their own.
        calls_python[(1,)](Tensor())


for statement in sys.argv[1:]:
    exec(statement)
