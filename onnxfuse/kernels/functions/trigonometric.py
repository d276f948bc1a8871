"""The circular functions and their inverses."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from onnxfuse.kernels.definitions import single
from onnxfuse.kernels.functions import coefficients
from onnxfuse.kernels.functions.basic import (
    absolute,
    bits,
    copysign,
    equal,
    flip_sign,
    libm,
    mad,
    polynomial,
    rarely,
    select,
    sign_bit,
    sqrt,
)
from onnxfuse.kernels.functions.exponential import ROUNDER
from onnxfuse.kernels.ir import Routine, Value, apply

sin, cos, tan, asin, acos, atan = map(libm, ["sin", "cos", "tan", "asin", "acos", "atan"])

PI = Fraction("3.14159265358979323846264338327950288")
# Up to here, three float32 parts of pi reduce an argument well enough. Beyond it, the C library does.
REDUCIBLE = 2.0**18


def _minus_multiple(x: Value, n: Value, period: Fraction) -> Value:
    """x - n * period. Each part is rounded down, so that all have one sign and zeros keep theirs."""
    for _ in range(3):
        part = np.float32(period)
        part = part if float(part) <= period else np.nextafter(part, np.float32(0))
        x, period = apply("fma", n, -float(part), x), period - Fraction(float(part))
    return x


def _odd(r: Value, terms: tuple[float, ...]) -> Value:
    """r + r**3 P(r**2)."""
    square = r * r
    return mad(r * square, polynomial(square, terms), r)


@Routine
def _far_sin(x: Value) -> Value:
    return sin.reference(x)


@Routine
def _far_cos(x: Value) -> Value:
    return cos.reference(x)


@Routine
def _far_tan(x: Value) -> Value:
    return tan.reference(x)


@sin.when(single)
@Routine
def _sin(x: Value) -> Value:
    a = absolute(x)
    turns = mad(a, 1 / math.pi, ROUNDER)
    r = _minus_multiple(a, turns - ROUNDER, PI)
    usual = flip_sign(_odd(r, coefficients.SIN), (bits(turns) << 31) ^ sign_bit(x))
    return rarely(a > REDUCIBLE, usual, _far_sin, x)


@cos.when(single)
@Routine
def _cos(x: Value) -> Value:
    a = absolute(x)
    turns = mad(a, 1 / math.pi, 0.5) + ROUNDER
    r = _minus_multiple(a, turns - ROUNDER - 0.5, PI)
    usual = flip_sign(_odd(r, coefficients.SIN), bits(turns) << 31)
    return rarely(a > REDUCIBLE, usual, _far_cos, x)


@tan.when(single)
@Routine
def _tan(x: Value) -> Value:
    a = absolute(x)
    turns = mad(a, 2 / math.pi, ROUNDER)
    t = _odd(_minus_multiple(a, turns - ROUNDER, PI / 2), coefficients.TAN)
    usual = flip_sign(select(equal(bits(turns) & 1, 0), t, -1 / t), sign_bit(x))
    return rarely(a > REDUCIBLE, usual, _far_tan, x)


def _folded_asin(x: Value) -> tuple[Value, Value]:
    """(near, t): t is asin |x| where |x| is near 0, and acos |x| / 2 elsewhere."""
    a = absolute(x)
    near = a <= 0.5
    square = select(near, a * a, mad(a, -0.5, 0.5))
    r = select(near, a, sqrt(square))
    return near, mad(r * square, polynomial(square, coefficients.ASIN), r)


@asin.when(single)
@Routine
def _asin(x: Value) -> Value:
    near, t = _folded_asin(x)
    return copysign(select(near, t, mad(t, -2, math.pi / 2)), x)


@acos.when(single)
@Routine
def _acos(x: Value) -> Value:
    near, t = _folded_asin(x)
    return select(near, math.pi / 2 - copysign(t, x), select(x < 0, mad(t, -2, math.pi), t + t))


@atan.when(single)
@Routine
def _atan(x: Value) -> Value:
    a = absolute(x)
    far = a > 1
    t = _odd(select(far, 1 / a, a), coefficients.ATAN)
    return copysign(select(far, math.pi / 2 - t, t), x)
