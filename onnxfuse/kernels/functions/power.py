"""C's pow, for every pair of types; constant exponents get cheaper forms."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxfuse.kernels.definitions import Definition, single
from onnxfuse.kernels.dtypes import F32, F64, U64
from onnxfuse.kernels.functions.basic import (
    absolute,
    clamp,
    convert,
    copysign,
    equal,
    ldexp,
    libm,
    polynomial,
    rint,
    select,
    sqrt,
)
from onnxfuse.kernels.functions.casts import cast
from onnxfuse.kernels.functions.exponential import LN2, log_or_limit, small_exp2m1, split
from onnxfuse.kernels.ir import Routine, Value, apply, const

_pow = libm("pow")


@Definition
def power(x: Value, y: Value) -> Value:
    if x.dtype.is_floating_point():
        return _pow(x, y)
    if y.dtype.is_floating_point():
        return cast(_pow(convert(x, F64), y), x.dtype)
    # As in C, a negative power truncates to 0 unless the base is 1 or -1, where only its parity counts.
    exact = convert(apply("integer_power", convert(x, U64), convert(y, U64)), x.dtype)
    return select((y < 0) & ~equal(absolute(x), 1), 0, exact)


def _float_to(*exponents: float) -> Callable[[Value, Value], bool]:
    return lambda x, y: x.dtype.is_floating_point() and y.op == "const" and y.number in exponents


def _by_squaring(x: Value, n: int) -> Value:
    if n < 0:
        return _by_squaring(1 / x, -n)
    if n < 2:
        return x if n else const(1, x.dtype)
    half = _by_squaring(x, n // 2)
    return half * half * x if n % 2 else half * half


@power.when(_float_to(-2, -1, 0, 1, 2, 3, 4))
def _few_roundings(x: Value, y: Value) -> Value:
    return _by_squaring(x, int(y.number))


@power.when(lambda x, y: single(x) and y.op == "const" and y.number in range(-32, 33))
def _squaring_in_float64(x: Value, y: Value) -> Value:
    return convert(_by_squaring(convert(x, F64), int(y.number)), F32)


@power.when(lambda x, y: x.dtype.is_integer() and y.dtype.is_integer() and y.number in range(65))
def _integer_squaring(x: Value, y: Value) -> Value:
    return _by_squaring(x, int(y.number))


@power.when(_float_to(0.5, -0.5))
def _square_root(x: Value, y: Value) -> Value:
    # pow, unlike sqrt, gives +0 for -0 and +inf for -inf.
    root = select(equal(x, -math.inf), math.inf, sqrt(x) + 0)
    return root if y.number > 0 else 1 / root


@power.when(single)
@Routine
def _power(x: Value, y: Value) -> Value:
    """2**(y log2 |x|). The product needs 32 good bits, so it alone is in float64."""
    a, exponent = absolute(x), convert(y, F64)
    n, m = split(a)
    s = (convert(m, F64) - 1) / (convert(m, F64) + 1)
    log2_m = s * polynomial(s * s, [2 / LN2 / (2 * k + 1) for k in range(6)])
    product = exponent * (convert(log_or_limit(a, n), F64) + log2_m)
    t = select(equal(exponent, 0) | equal(a, 1), 0, clamp(product, -200, 200))
    magnitude = ldexp(1 + small_exp2m1(convert(t - rint(t), F32)), convert(rint(t), F32))

    whole = equal(rint(exponent), exponent)
    odd = whole & ~equal(rint(exponent * 0.5), exponent * 0.5)
    signed = select(odd, copysign(magnitude, x), magnitude)
    return select((x < 0) & (a < math.inf) & ~whole, math.nan, signed)
