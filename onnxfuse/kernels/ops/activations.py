"""Activations: ONNX's, and onnxruntime's own."""

from __future__ import annotations

from onnxfuse.errors import Unsupported
from onnxfuse.kernels.dtypes import F64
from onnxfuse.kernels.functions import gates
from onnxfuse.kernels.functions.basic import absolute, at_most, clamp, convert, select
from onnxfuse.kernels.functions.casts import cast
from onnxfuse.kernels.functions.exponential import expm1
from onnxfuse.kernels.ir import Operand, Value, alike
from onnxfuse.kernels.ops.table import MICROSOFT, op

op("Sigmoid")(gates.sigmoid)
op("Softplus")(gates.softplus)
op("Mish")(gates.mish)


@op("Relu")
def relu(x: Value) -> Value:
    return select(x <= 0, 0, x)


@op("LeakyRelu")
@op("PRelu", since=7)
def leaky_relu(x: Value, alpha: Operand = 0.01) -> Value:
    return gates.leaky(*alike(x, alpha))


@op("ThresholdedRelu", since=10)
def thresholded_relu(x: Value, alpha: float = 1.0) -> Value:
    return select(x > alpha, x, 0)


@op("Elu")
def elu(x: Value, alpha: float = 1.0) -> Value:
    return select(x > 0, x, alpha * expm1(x))


@op("Selu")
def selu(x: Value, alpha: float, gamma: float) -> Value:
    return select(x > 0, gamma * x, gamma * alpha * expm1(x))


@op("Celu")
def celu(x: Value, alpha: float = 1.0) -> Value:
    return relu(x) + at_most(alpha * expm1(x / alpha), 0)


@op("HardSigmoid")
def hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clamp(alpha * x + beta, 0, 1)


@op("HardSwish")
def hard_swish(x: Value) -> Value:
    # x + 3 is exact where it cancels; x / 6 + 1/2 is not.
    return x * (clamp(x + 3, 0, 6) * (1 / 6))


@op("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + absolute(x))


@op("Shrink")
def shrink(x: Value, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = convert(x, F64) if x.dtype.is_integer() else x
    return cast(select(real < -lambd, real + bias, select(real > lambd, real - bias, 0)), x.dtype)


@op("Swish")
def swish(x: Value, alpha: float = 1.0) -> Value:
    return gates.silu(x) if alpha == 1 else x * gates.sigmoid(alpha * x)


@op("SwiGLU")
def swiglu(gate: Value, value: Value, alpha: float = 1.0) -> Value:
    return swish(gate, alpha) * value


@op("Gelu")
@op("Gelu", domain=MICROSOFT)
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise Unsupported("its approximation is neither none nor tanh")
    return gates.tanh_gelu(x) if approximate == "tanh" else gates.gelu(x)


@op("GeGLU")
def geglu(gate: Value, value: Value, approximate: str = "none") -> Value:
    return gelu(gate, approximate) * value


@op("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value) -> Value:
    return gates.gelu(x + bias)


@op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gates.tanh_gelu(x if bias is None else x + bias)


@op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, alpha: float = 1.702) -> Value:
    return swish(x, alpha)
