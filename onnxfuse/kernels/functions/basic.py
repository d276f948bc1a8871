"""Exact building blocks: choice, sign, order, and polynomials."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnx_ir import DataType

from onnxfuse.kernels.definitions import Definition
from onnxfuse.kernels.dtypes import BOOL, F64, UNSIGNED, width
from onnxfuse.kernels.ir import Operand, Routine, Value, alike, apply, make


def equal(a: Value, b: Operand) -> Value:
    return ~(a ^ b) if a.dtype == BOOL else apply("equal", a, b, dtype=BOOL)


def is_nan(x: Value) -> Value:
    return ~equal(x, x)


def select(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    if condition.op == "const":
        return a if condition.number else b
    return make("select", a.dtype, (condition, a, b))


def rarely(condition: Value, usual: Value, otherwise: Routine, *operands: Value) -> Value:
    """`otherwise(*operands)` where the condition holds, computed only if it holds somewhere."""
    if condition.op == "const":
        return otherwise(*operands) if condition.number else usual
    return make("rare", usual.dtype, (condition, usual, *operands), otherwise)


def unless(condition: Value, message: str, value: Value) -> Value:
    """`value`; but the run fails with `message` if the condition holds for any element."""
    if condition.op == "const" and not condition.number:
        return value
    return make("trap", value.dtype, (condition, value), message)


def convert(x: Value, dtype: DataType) -> Value:
    return x if x.dtype == dtype else make("convert", dtype, (x,))


def bitcast(x: Value, dtype: DataType) -> Value:
    return x if x.dtype == dtype else make("bitcast", dtype, (x,), dtype)


def bits(x: Value) -> Value:
    return bitcast(x, UNSIGNED[width(x.dtype)])


def sign_bit(x: Value) -> Value:
    return bits(x) & (1 << x.dtype.bitwidth - 1)


def flip_sign(x: Value, sign: Value) -> Value:
    """x, negated where the top bit of the unsigned `sign`, whose other bits are clear, is set."""
    return bitcast(bits(x) ^ sign, x.dtype)


@Routine
def absolute(x: Value) -> Value:
    if x.dtype.is_floating_point():
        return bitcast(bits(x) & (1 << x.dtype.bitwidth - 1) - 1, x.dtype)
    return select(x < 0, -x, x) if x.dtype.is_signed() else x


@Routine
def copysign(magnitude: Value, sign: Value) -> Value:
    return bitcast(bits(absolute(magnitude)) | sign_bit(sign), magnitude.dtype)


def at_least(x: Value, bound: Operand) -> Value:
    """max(x, bound) in one instruction: x where they are equal or either is NaN."""
    return select(x < bound, bound, x)


def at_most(x: Value, bound: Operand) -> Value:
    return select(x > bound, bound, x)


def clamp(x: Value, low: float, high: float) -> Value:
    return at_most(at_least(x, low), high)


def _never_nan(x: Value) -> bool:
    return not x.dtype.is_floating_point() or (x.op == "const" and not math.isnan(x.number))


def _extremum(limit: Callable[[Value, Value], Value]) -> Definition:
    """NumPy's maximum or minimum: NaN if either operand is, and the second of two equal ones."""
    extremum = Definition(lambda a, b: select(is_nan(a), a, limit(b, a)))
    extremum.when(lambda a, b: _never_nan(a))(lambda a, b: limit(b, a))
    # Equal operands differ only when they are zeros.
    extremum.when(lambda a, b: _never_nan(b) and b.number != 0)(limit)
    # The choice is made outside a loop that does not change `a`, and then two instructions are left.
    extremum.when(lambda a, b: b.op != "const")(lambda a, b: limit(b, a) - select(is_nan(a), a, 0))
    return extremum


maximum = _extremum(at_least)
minimum = _extremum(at_most)


def sqrt(x: Value) -> Value:
    return apply("sqrt", x)


def rint(x: Value) -> Value:
    return apply("rint", x)


def mad(a: Operand, b: Operand, c: Operand) -> Value:
    return apply("mad", a, b, c)


def ldexp(x: Operand, exponent: Value) -> Value:
    return apply("ldexp", x, exponent)


def ratio(a: Operand, b: Value) -> Value:
    return apply("ratio", a, b)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    *lower, second, top = coefficients
    total = mad(x, top, second)
    for coefficient in reversed(lower):
        total = mad(total, x, coefficient)
    return total


def libm(name: str) -> Definition:
    """A function whose reference is the C library's, in float64."""

    def in_float64(*args: Value) -> Value:
        return convert(apply("libm", *(convert(arg, F64) for arg in args), attr=name), args[0].dtype)

    return Definition(in_float64)
