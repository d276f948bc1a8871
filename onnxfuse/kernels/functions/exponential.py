"""exp, log, and the functions built on them. The float32 forms handle special values too."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxfuse.kernels.definitions import single
from onnxfuse.kernels.dtypes import F32, I32
from onnxfuse.kernels.functions import coefficients
from onnxfuse.kernels.functions.basic import (
    absolute,
    at_least,
    at_most,
    bitcast,
    bits,
    clamp,
    convert,
    copysign,
    equal,
    flip_sign,
    ldexp,
    libm,
    mad,
    polynomial,
    rarely,
    ratio,
    select,
    sign_bit,
    sqrt,
)
from onnxfuse.kernels.ir import Operand, Routine, Value, const

exp, expm1, log, log1p, erf, erfc = map(libm, ["exp", "expm1", "log", "log1p", "erf", "erfc"])
sinh, cosh, tanh, asinh, acosh, atanh = map(libm, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])

LN2 = math.log(2)
LN2_HIGH = 0.693359375  # nine bits, so that its product with an exponent is exact without FMA
# Adding this to a small float32 rounds it to a whole number, which is then in the sum's low bits.
ROUNDER = 1.5 * 2**23
# A power of two is held this many doublings higher, so that it is a normal number where exp is not.
RAISE = 64
# That power has no bits left here, so exp is 0 with no underflow, which some CPUs are slow at.
VANISHING = -(127 + RAISE) * LN2
# It is still finite here.
LOW_LIMIT = 43.5
# As many doublings as float32's denormals span, and one for rounding.
LOWER = 24
# float32's erf is 1 from here on.
ERF_LIMIT = 4.0


def _nearest(x: Value, factor: Operand, doublings: int = 0) -> tuple[Value, Value]:
    """(n, 2**(n + doublings)) for the whole n that is nearest to x * factor.

    The power holds only while it is a normal number.
    """
    bias = ROUNDER + 127 + doublings
    biased = mad(x, factor, bias)
    return biased - bias, bitcast(bits(biased) << 23, F32)


def _rest(x: Value, n: Value) -> Value:
    """x - n ln 2."""
    return mad(n, LN2_HIGH - LN2, mad(n, -LN2_HIGH, x))


def _reduce(x: Value) -> tuple[Value, Value]:
    """(n, r) with x = n ln 2 + r, n whole and |r| <= ln 2 / 2."""
    n = mad(x, 1 / LN2, ROUNDER) - ROUNDER
    return n, _rest(x, n)


def _scaled_exp(x: Value, doublings: int = 0) -> Value:
    """exp(x) * 2**doublings, for |x| < 150."""
    n, r = _reduce(x)
    return ldexp(polynomial(r, (1, 1, *coefficients.EXP)), n + doublings if doublings else n)


def low_exp(x: Value, doublings: int = 0, terms: Sequence[float] = (1, *coefficients.EXP)) -> Value:
    """The same for x up to LOW_LIMIT, where one power of two spans the range."""
    x = at_least(x, VANISHING)
    n, scale = _nearest(x, 1 / LN2, RAISE)
    lowered = [term * 2.0 ** (doublings - RAISE) for term in (1, *terms)]
    return polynomial(_rest(x, n), lowered) * scale


def _small_expm1(r: Value) -> Value:
    return mad(r * r, polynomial(r, coefficients.EXP), r)


def logistic(x: Value) -> Value:
    """float32 1 / (1 + exp(-x)), with both sides lowered so that exp fits until the quotient is 0."""
    x = clamp(x, -(128 + LOWER) * LN2, 20)
    n, scale = _nearest(x, -1 / LN2, -LOWER)
    mirrored = [term * (-1) ** power for power, term in enumerate((1, *coefficients.SHORT_EXP))]
    rest = mad(n, LN2 - LN2_HIGH, mad(n, LN2_HIGH, x))
    return 2.0**-LOWER / mad(polynomial(rest, mirrored), scale, 2.0**-LOWER)


def small_exp2m1(f: Value) -> Value:
    """2**f - 1, for |f| <= 1/2."""
    return f * polynomial(f, coefficients.EXP2)


@Routine
def _high_exp(x: Value) -> Value:
    return _scaled_exp(at_most(x, 89))


@exp.when(single)
@Routine
def _exp(x: Value) -> Value:
    return rarely(x > LOW_LIMIT, low_exp(x), _high_exp, x)


def exp_of_negative(x: Value) -> Value:
    """exp(x) for x <= 0. In float32 it is a step shorter than Exp, and about 2 ULP off."""
    return _exp_of_negative(x) if single(x) else exp(x)


@Routine
def _exp_of_negative(x: Value) -> Value:
    return low_exp(x, terms=coefficients.SHORT_EXP)


@Routine
def exp_up_to_one(x: Value) -> Value:
    """The lesser of exp(x) and 1, as accurate as Exp."""
    return low_exp(at_most(x, 0)) if single(x) else exp(at_most(x, 0))


@expm1.when(single)
@Routine
def _expm1(x: Value) -> Value:
    n, r = _reduce(clamp(x, -20, 89))
    half = ldexp(0.5, n)  # 2**128 would overflow where the result does not
    return select(absolute(x) < 2**-25, x, 2 * mad(half, _small_expm1(r), half - 0.5))


def _split_normal(x: Value) -> tuple[Value, Value]:
    pattern = bitcast(x, I32)
    n = (pattern - bitcast(const(math.sqrt(0.5), F32), I32)) >> 23
    return convert(n, F32), bitcast(pattern - (n << 23), F32)


def split(x: Value) -> tuple[Value, Value]:
    """(n, m) with x = 2**n m and m within [sqrt(1/2), sqrt(2)), for a positive finite x."""
    denormal = x < 2**-126
    n, m = _split_normal(select(denormal, x * 2**24, x))
    return select(denormal, n - 24, n), m


def log_or_limit(x: Value, usual: Value) -> Value:
    """`usual` where x is positive and finite, and elsewhere what a logarithm of x is."""
    otherwise = select(equal(x, 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), usual, otherwise)


def _log_of_parts(n: Value, m: Value, correction: Value | None = None) -> Value:
    f = m - 1
    small = n * (LN2 - LN2_HIGH) if correction is None else mad(n, LN2 - LN2_HIGH, correction)
    return mad(n, LN2_HIGH, mad(f * f, polynomial(f, coefficients.LOG), small) + f)


@Routine
def _any_log(x: Value) -> Value:
    return log_or_limit(x, _log_of_parts(*split(x)))


@log.when(single)
@Routine
def _log(x: Value) -> Value:
    # Adding 1 to the exponent takes all but the positive normal numbers below 2.
    return rarely(bitcast(x, I32) + (1 << 23) < 2 << 23, _log_of_parts(*_split_normal(x)), _any_log, x)


@log1p.when(single)
@Routine
def _log1p(x: Value) -> Value:
    u = 1 + x
    return select(equal(x, 0), x, log_or_limit(u, _log_of_parts(*_split_normal(u), (x - (u - 1)) / u)))


def _is_scaled(x: Value) -> bool:
    """Whether x is a float32 quotient whose divisor is a constant with a normal reciprocal."""
    divisor = x.args[1].number if x.op == "div" else None
    return single(x) and divisor is not None and 2**-126 <= abs(divisor) <= 2**126


@erf.when(_is_scaled)
def _erf_of_quotient(x: Value) -> Value:
    """As in a written-out GELU. The product is at most 1 ULP from the quotient, and erf has that to spare."""
    return _erf(x.args[0] * (1 / x.args[1]))


@erf.when(single)
@Routine
def _erf(x: Value) -> Value:
    a = at_most(absolute(x), ERF_LIMIT)
    slope = polynomial(a, coefficients.ERFC)
    n, scale = _nearest(a, slope)
    rest = mad(a, slope, -n)
    size = mad(scale * rest, polynomial(rest, [-term for term in coefficients.EXP2]), 1 - scale)
    return flip_sign(size, sign_bit(x))


def minus_normal_tail(start: Value, a: Value) -> Value:
    """float32 start - erfc(a / sqrt 2) / 2 for a >= 0, to an absolute accuracy. The tail ends at 0."""
    t = at_least(a * polynomial(a, coefficients.NORMAL), -126)
    n, scale = _nearest(t, 1, -1)
    return mad(scale, polynomial(t - n, [-term for term in (1, *coefficients.SHORT_EXP2)]), start)


@tanh.when(single)
@Routine
def _tanh(x: Value) -> Value:
    """h / (h + 1), where h = expm1(2x) / 2. The larger x is, the less an error in reducing it shows."""
    a = at_most(absolute(x), 10)
    n, scale = _nearest(a, 2 / LN2)
    r = mad(n, -LN2 / 2, a)
    small = mad(r * r, polynomial(r, [term * 2**power for power, term in enumerate(coefficients.EXP, 1)]), r)
    h = mad(scale, small, mad(scale, 0.5, -0.5))
    return copysign(ratio(h, h + 1), x)


@cosh.when(single)
@Routine
def _cosh(x: Value) -> Value:
    half = _scaled_exp(at_most(absolute(x), 90), -1)
    return half + 0.25 / half


@sinh.when(single)
@Routine
def _sinh(x: Value) -> Value:
    half = _scaled_exp(at_most(absolute(x), 90), -1)
    square = x * x
    near_zero = mad(x * square, polynomial(square, coefficients.SINH), x)
    return copysign(select(absolute(x) < 1, near_zero, half - 0.25 / half), x)


def _area(a: Value, excess: Value) -> Value:
    """log(1 + excess), where 1 + excess tends to 2a and overflows, through a squared, long before a does."""
    huge = a > 2**12
    result = log1p(select(huge, a - 1, excess))
    return select(huge, result + LN2, result)


@asinh.when(single)
@Routine
def _asinh(x: Value) -> Value:
    a = absolute(x)
    return copysign(_area(a, a + a * a / (1 + sqrt(mad(a, a, 1)))), x)


@acosh.when(single)
@Routine
def _acosh(x: Value) -> Value:
    t = x - 1
    return select(x < 1, math.nan, _area(x, t + sqrt(mad(t, t, t + t))))


@atanh.when(single)
@Routine
def _atanh(x: Value) -> Value:
    a = absolute(x)
    magnitude = select(a > 1, math.nan, 0.5 * log1p((a + a) / (1 - a)))
    return copysign(magnitude, x)
