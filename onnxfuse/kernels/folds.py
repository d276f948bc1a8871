"""The ways to reduce. They work on float32, float64 and int64; ops convert any other type."""

from __future__ import annotations

import enum
import math

from onnx_ir import DataType

from onnxfuse.kernels.functions.basic import at_least, maximum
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
        if self is Fold.MAX and x.dtype.is_floating_point():
            return maximum.reference(total, x)  # its alternatives would make each step wait longer
        return at_least(total, x)

    def identity(self, dtype: DataType) -> Value:
        lowest = -math.inf if dtype.is_floating_point() else -(2**63)
        return const({Fold.SUM: 0, Fold.PRODUCT: 1}.get(self, lowest), dtype)
