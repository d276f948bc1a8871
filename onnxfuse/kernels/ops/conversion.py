"""Ops that pass their input on, as it is or as another type."""

from __future__ import annotations

from onnx_ir import DataType

from onnxfuse.errors import Unsupported
from onnxfuse.kernels.dtypes import BOOL, SUPPORTED, in_memory, width
from onnxfuse.kernels.functions.basic import bitcast
from onnxfuse.kernels.functions.casts import cast, decode, encode
from onnxfuse.kernels.ir import Value, const
from onnxfuse.kernels.ops.table import Role, Typed, op


def _target(to: int) -> DataType:
    if to not in SUPPORTED:
        raise Unsupported("its result's type is not supported")
    return DataType(to)


# `saturate` and `round_mode` concern 8-bit floats alone.
@op("Cast", Role.TYPED, since=6)
@op("CastLike", Role.TYPED, Role.TYPE_ONLY)
def cast_(x: Typed, to: int, saturate: int = 1, round_mode: str = "up") -> Typed:
    dtype = _target(to)
    return Typed(cast(x.value, dtype), dtype)


@op("BitCast", Role.TYPED)
def bit_cast(x: Typed, to: int) -> Typed:
    dtype = _target(to)
    if width(dtype) != width(x.dtype):
        raise Unsupported("its two types differ in width")
    return Typed(decode(bitcast(encode(x.value, x.dtype), in_memory(dtype)), dtype), dtype)


@op("Identity")
def identity(x: Value) -> Value:
    return x


@op("Dropout", since=7)
def dropout_7(x: Value, ratio: float = 0.5) -> Value:
    """These versions do not say what the mask is at inference, so a node that has one is refused."""
    return x


@op("Dropout", Role.BROADCAST, Role.SCALAR, Role.SCALAR, since=12)
def dropout(
    x: Value, ratio: Value | None = None, training: Value | None = None, seed: int = 0
) -> list[Value]:
    if training is not None and (training.op != "const" or training.number):
        raise Unsupported("it may be in training mode")
    return [x, const(True, BOOL)]
