"""Division and remainders. No divisor raises a signal: zero is an error, and INT_MIN / -1 wraps."""

from __future__ import annotations

from onnxfuse.kernels.definitions import Definition
from onnxfuse.kernels.dtypes import F32, F64, I32, width
from onnxfuse.kernels.functions.basic import convert, copysign, equal, libm, select, unless
from onnxfuse.kernels.ir import Value, alike, apply

_fmod = libm("fmod")


@Definition
def _quotient(a: Value, b: Value) -> Value:
    return apply("quotient", a, b)


# Compilers turn division by a constant into multiplication, which is faster still.
@_quotient.when(lambda a, b: a.dtype.is_integer() and width(a.dtype) <= 4 and b.op != "const")
def _quotient_of_floats(a: Value, b: Value) -> Value:
    """No CPU divides integer vectors. A float with bits to spare never rounds up to the next integer."""
    real, whole = (F32, I32) if width(a.dtype) < 4 else (F64, a.dtype)
    return convert(convert(convert(a, real) / convert(b, real), whole), a.dtype)


def divide(a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point():
        return a / b
    zero = equal(b, 0)
    if a.dtype.is_signed():
        negate = equal(b, -1)
        result = select(negate, -a, _quotient(a, select(zero | negate, 1, b)))
    else:
        result = _quotient(a, select(zero, 1, b))
    return unless(zero, "integer division by zero", result)


def truncated_remainder(a: Value, b: Value) -> Value:
    """C's remainder, with the sign of a."""
    return _fmod(a, b) if a.dtype.is_floating_point() else a - divide(a, b) * b


def floored_remainder(a: Value, b: Value) -> Value:
    """Python's remainder, with the sign of b."""
    rest = truncated_remainder(a, b)
    if not a.dtype.is_signed():
        return rest
    zero = copysign(*alike(0, b)) if a.dtype.is_floating_point() else rest
    return select(equal(rest, 0), zero, select((rest < 0) ^ (b < 0), rest + b, rest))
