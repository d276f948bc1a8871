"""The gates that activations are made of."""

from __future__ import annotations

import math

from onnxfuse.kernels.definitions import Definition, single
from onnxfuse.kernels.dtypes import F32, I32
from onnxfuse.kernels.functions import coefficients
from onnxfuse.kernels.functions.basic import (
    absolute,
    at_least,
    at_most,
    bitcast,
    mad,
    polynomial,
    ratio,
    select,
)
from onnxfuse.kernels.functions.exponential import (
    erfc,
    exp,
    log1p,
    logistic,
    low_exp,
    minus_normal_tail,
    tanh,
)
from onnxfuse.kernels.ir import Routine, Value, const

# exp(x) is a float32 denormal long before x exp(x) is. Held this many doublings higher, it keeps its bits.
HEADROOM = 16


def _decay(x: Value, doublings: int = 0) -> Value:
    return low_exp(-absolute(x), doublings)


@Definition
def leaky(x: Value, slope: Value) -> Value:
    return select(x > 0, x, x * slope)


@leaky.when(lambda x, slope: slope.op == "const" and 0 < slope.number < 1)
def _gently_leaky(x: Value, slope: Value) -> Value:
    return at_least(x, x * slope)


@Definition
def sigmoid(x: Value) -> Value:
    e = exp(-absolute(x))
    return select(x < 0, e, 1) / (1 + e)


@sigmoid.when(single)
@Routine
def _sigmoid(x: Value) -> Value:
    return logistic(x)


@Definition
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@silu.when(single)
@Routine
def _silu(x: Value) -> Value:
    raised = _decay(x, HEADROOM)
    return select(x < 0, x * raised * 2**-HEADROOM, x) / mad(raised, 2**-HEADROOM, 1)


@Definition
def softplus(x: Value) -> Value:
    return at_least(x, 0) + log1p(exp(-absolute(x)))


@softplus.when(single)
@Routine
def _softplus(x: Value) -> Value:
    e = _decay(x)
    return at_least(x, 0) + mad(e * e, polynomial(e, coefficients.SOFTPLUS), e)


def _raised_mish_gate(x: Value, doublings: int) -> Value:
    """tanh(softplus(x)) * 2**doublings with one exp: n / (n + 2), where n = e (e + 2) and e = exp(x)."""
    raised = low_exp(at_most(x, 20), doublings)
    e = raised * 2**-doublings if doublings else raised
    n = mad(raised, e, raised + raised)
    return ratio(n, mad(n, 2**-doublings, 2) if doublings else n + 2)


@Routine
def _tanh_softplus(x: Value) -> Value:
    return _raised_mish_gate(x, 0)


@Definition
def hyperbolic_tangent(x: Value) -> Value:
    return tanh(x)


@hyperbolic_tangent.when(lambda x: x.attr is _softplus)
def _of_softplus(x: Value) -> Value:
    return _tanh_softplus(*x.args)


@Definition
def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


@mish.when(single)
@Routine
def _mish(x: Value) -> Value:
    return select(x > 20, x, x * _raised_mish_gate(x, HEADROOM) * 2**-HEADROOM)


@Definition
def gelu(x: Value) -> Value:
    return x * (0.5 * erfc(x * -math.sqrt(0.5)))


@gelu.when(single)
@Routine
def _gelu(x: Value) -> Value:
    a = absolute(x)
    return a * minus_normal_tail(select(bitcast(x, I32) < 0, -0.0, const(1, F32)), a)


def tanh_gelu(x: Value) -> Value:
    """(1 + tanh u) / 2 is sigmoid 2u, which does not cancel."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * mad(x * x, slope * 0.044715, slope))
