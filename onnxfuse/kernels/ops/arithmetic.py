"""Arithmetic, rounding and the mathematical functions."""

from __future__ import annotations

import math
import operator
from functools import reduce

from onnxfuse.errors import Unsupported
from onnxfuse.kernels.dtypes import F64
from onnxfuse.kernels.functions import division, exponential, trigonometric
from onnxfuse.kernels.functions.basic import (
    absolute,
    at_least,
    at_most,
    convert,
    equal,
    is_nan,
    maximum,
    minimum,
    rint,
    select,
    sqrt,
)
from onnxfuse.kernels.functions.casts import cast
from onnxfuse.kernels.functions.gates import hyperbolic_tangent
from onnxfuse.kernels.functions.power import power
from onnxfuse.kernels.ir import Operand, Value, alike, apply
from onnxfuse.kernels.ops.table import Role, op

# Before version 7 the binary ops had a broadcasting rule of their own.
op("Add", since=7)(operator.add)
op("Sub", since=7)(operator.sub)
op("Mul", since=7)(operator.mul)
op("Div", since=7)(division.divide)
op("Pow", since=7)(power)
op("Neg")(operator.neg)
op("Abs")(absolute)
op("Sqrt")(sqrt)
op("Round")(rint)
op("IsNaN")(is_nan)
op("Tanh")(hyperbolic_tangent)

for _name in ("Exp", "Expm1", "Log", "Log1p", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
    op(_name)(getattr(exponential, _name.lower()))
for _name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"):
    op(_name)(getattr(trigonometric, _name.lower()))


@op("Erf")
def erf(x: Value) -> Value:
    return cast(exponential.erf(convert(x, F64) if x.dtype.is_integer() else x), x.dtype)


@op("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@op("Floor")
def floor(x: Value) -> Value:
    return apply("floor", x)


@op("Ceil")
def ceil(x: Value) -> Value:
    return apply("ceil", x)


@op("Sign")
def sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, absolute(x)))


@op("Mod")
def mod(a: Value, b: Value, fmod: int = 0) -> Value:
    return division.truncated_remainder(a, b) if fmod else division.floored_remainder(a, b)


@op("Max")
def max_(*operands: Value) -> Value:
    return reduce(maximum, operands)


@op("Min")
def min_(*operands: Value) -> Value:
    return reduce(minimum, operands)


@op("Sum")
def sum_(*operands: Value) -> Value:
    return reduce(operator.add, operands)


@op("Mean")
def mean(*operands: Value) -> Value:
    return sum_(*operands) / len(operands)


@op("Clip", Role.BROADCAST, Role.SCALAR, Role.SCALAR)
def clip(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    """The bounds are attributes before version 11. `max` wins where they cross."""
    for limit, given in (at_least, min), (at_most, max):
        if given is not None:
            x, bound = alike(x, given)
            x = limit(x, bound)
            if x.dtype.is_floating_point():
                x = select(is_nan(bound), math.nan, x)
    return x


@op("BatchNormalization", Role.BROADCAST, *[Role.PER_CHANNEL] * 4, since=7)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise Unsupported("it is in training mode")
    scale, bias, mean, variance = (convert(value, x.dtype) for value in (scale, bias, mean, variance))
    return (x - mean) * (scale / sqrt(variance + epsilon)) + bias


@op("IsInf")
def is_inf(x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (equal(x, -math.inf) & bool(detect_negative)) | (equal(x, math.inf) & bool(detect_positive))
