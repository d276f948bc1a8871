"""Arithmetic on sizes and strides, which the host does before any loop runs.

What is obvious is not computed.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from onnxfuse.kernels.dtypes import BOOL, I64, in_memory
from onnxfuse.kernels.functions import basic
from onnxfuse.kernels.ir import Buffer, Value, const, make, walk

type Shape = tuple[Value, ...]

ZERO, ONE = const(0, I64), const(1, I64)
TRUE, FALSE = const(True, BOOL), const(False, BOOL)
# More than any tensor's elements, and far enough from the type's limit that two can be added.
HUGE = 2**61


def whole(number: int) -> Value:
    return const(number, I64)


def equal(a: Value, b: Value | int) -> Value:
    return TRUE if a is b else basic.equal(a, b)


def choose(condition: Value, a: Value, b: Value) -> Value:
    return a if a is b else basic.select(condition, a, b)


def all_of(conditions: Iterable[Value]) -> Value:
    open_ = [condition for condition in conditions if condition is not TRUE]
    return FALSE if FALSE in open_ else reduce(operator.and_, open_) if open_ else TRUE


def any_of(conditions: Iterable[Value]) -> Value:
    open_ = [condition for condition in conditions if condition is not FALSE]
    return TRUE if TRUE in open_ else reduce(operator.or_, open_) if open_ else FALSE


def is_negative(number: Value) -> Value:
    return FALSE if number.op in ("size", "broadcast", "product") else number < 0


def plus(a: Value, b: Value) -> Value:
    return b if a is ZERO else a if b is ZERO else a + b


def minus(a: Value, b: Value) -> Value:
    return ZERO if a is b else a if b is ZERO else a - b


def times(a: Value, b: Value) -> Value:
    return ZERO if ZERO in (a, b) else b if a is ONE else a if b is ONE else a * b


def over(a: Value, b: Value) -> Value:
    """Division towards zero. A divisor below 1 counts as 1, so that it raises no signal."""
    return a if b is ONE else make("quotient", I64, (a, most(b, ONE)))


def most(a: Value, b: Value) -> Value:
    return choose(is_negative(a) if b is ZERO else a < b, b, a)


def least(a: Value, b: Value) -> Value:
    return choose(b < a, b, a)


def count(shape: Sequence[Value]) -> Value:
    """The number of elements."""
    total = ONE
    for size in reversed(shape):
        if size.op == total.op == "const":
            total = whole(max(min(int(size.number) * int(total.number), HUGE), -HUGE))
        else:
            total = size if total is ONE else total if size is ONE else make("product", I64, (size, total))
    return total


def unless_unit(size: Value, stride: Value) -> Value:
    """Nothing moves along an axis of size 1. That is all there is to broadcasting."""
    return choose(equal(size, 1), ZERO, stride)


def dense(shape: Shape) -> Shape:
    """The strides of a tensor in row-major order."""
    return tuple(unless_unit(size, count(shape[k + 1 :])) for k, size in enumerate(shape))


def broadcast(a: Value, b: Value) -> Value:
    """The size that two sizes broadcast to, if they fit."""
    if sources(b) <= sources(a) or (a.op == "const" and a is not ONE):
        return a
    return b if sources(a) <= sources(b) or b.op == "const" else make("broadcast", I64, (a, b))


def sources(size: Value) -> frozenset[Value]:
    """The sizes that a size is the broadcast of."""
    found = walk([size], lambda value: value.op != "broadcast")
    return frozenset(value for value in found if value.op != "broadcast") - {ONE}


def load(buffer: Buffer | None, offset: Value, strides: Sequence[Value]) -> Value:
    while strides and strides[0] is ZERO:
        strides = strides[1:]
    return make("load", in_memory(buffer.dtype) if buffer else I64, (offset, *strides), buffer)


def strides_of(access: Value, rank: int) -> Shape:
    return (ZERO,) * (rank + 1 - len(access.args)) + access.args[1:]
