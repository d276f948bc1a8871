"""Conversions between ONNX's element types, and between memory and registers."""

from __future__ import annotations

from onnx_ir import DataType

from onnxfuse.kernels.dtypes import BF16, BOOL, F16, F32, F64, HALVES, I32, I64, U8, U16, U32, U64, width
from onnxfuse.kernels.functions.basic import absolute, bitcast, bits, convert, equal, is_nan, select
from onnxfuse.kernels.ir import Routine, Value, const, make


def decode(stored: Value, dtype: DataType) -> Value:
    """The value that the bits of an ONNX element stand for."""
    if dtype == F16:
        return make("from_half", F32, (stored,))
    if dtype == BF16:
        return bitcast(convert(stored, U32) << 16, F32)
    return ~equal(stored, 0) if dtype == BOOL else stored


def encode(x: Value, dtype: DataType) -> Value:
    """The bits to store for a value. This is where halves are rounded."""
    if dtype in HALVES and (stored := _undecoded(x, dtype)) is not None:
        return stored
    if dtype == F16:
        return make("to_half", U16, (x,))
    if dtype == BF16:
        return _to_bfloat16(x)
    return cast(x, U8) if dtype == BOOL else x


def _undecoded(x: Value, dtype: DataType) -> Value | None:
    """The bits that a half came from, if it has only been decoded. Keeping them keeps a NaN's payload."""
    stored = x
    for _ in range(3):  # decoding takes at most three steps
        stored = stored.args[0] if stored.args and stored.op != "load" else stored
        if stored.dtype == U16 and x is decode(stored, dtype):
            return stored
    return None


def rounded(x: Value, dtype: DataType) -> Value:
    """x as a tensor of that type would hold it."""
    return decode(encode(x, dtype), dtype) if dtype in HALVES else x


def cast(x: Value, to: DataType) -> Value:
    if to in HALVES:
        return rounded(_round_to_odd(x) if x.dtype == F64 else cast(x, F32), to)
    if x.dtype == to:
        return x
    if to == BOOL:
        return ~equal(x, 0)
    if x.dtype == BOOL:
        return select(x, const(1, to), 0)
    if x.dtype.is_floating_point() and to.is_integer():
        return _truncate(x, to)
    return convert(x, to)


def _truncate(x: Value, to: DataType) -> Value:
    """ONNX and C leave a float outside the integer's range undefined. This gives what x86 does."""
    through = I32 if width(to) < 4 or to == I32 else I64
    limit = 2.0 ** (through.bitwidth - 1)
    if to == U64:
        high = x >= limit
        return convert(_truncate(select(high, x - limit, x), I64), U64) ^ select(high, const(1 << 63, U64), 0)
    return convert(convert(select(absolute(x) < limit, x, -limit), through), to)


@Routine
def _to_bfloat16(x: Value) -> Value:
    upper = bits(x) >> 16
    nearest_even = (bits(x) + 0x7FFF + (upper & 1)) >> 16
    return convert(select(is_nan(x), upper | 0x40, nearest_even), U16)


@Routine
def _round_to_odd(x: Value) -> Value:
    """A float32 that rounds to the same half as the float64 x; the nearest one would round twice."""
    nearest = convert(x, F32)
    back = convert(nearest, F64)
    towards_zero = select(absolute(back) > absolute(x), bits(nearest) - 1, bits(nearest))
    return select(equal(back, x), nearest, bitcast(towards_zero | 1, F32))
