"""The ways to reduce. They work on float32, float64 and int64; ops convert any other type."""

from __future__ import annotations

import enum
import math

from onnx_ir import DataType

from onnxfuse.kernels.functions.basic import at_least, bitcast, bits, is_nan, select
from onnxfuse.kernels.ir import Value, const


class Fold(enum.Enum):
    SUM = "OF_SUM"
    PRODUCT = "OF_PRODUCT"
    MAX = "OF_MAX"
    # The maximum, but it may pass over a NaN.
    PEAK = "OF_PEAK"

    def combine(self, total: Value, x: Value) -> Value:
        if self is Fold.SUM:
            return total + x
        if self is Fold.PRODUCT:
            return total * x
        peak = at_least(total, x)
        if self is Fold.PEAK or not x.dtype.is_floating_point():
            return peak
        # With all bits set it is a NaN, and stays one. That takes less time than choosing x.
        ones = ~const(0, bits(x).dtype)
        return bitcast(bits(peak) | select(is_nan(x), ones, 0), x.dtype)

    def identity(self, dtype: DataType) -> Value:
        lowest = -math.inf if dtype.is_floating_point() else -(2**63)
        return const({Fold.SUM: 0, Fold.PRODUCT: 1}.get(self, lowest), dtype)
