"""Ops that reduce over axes. Floats are reduced as they are computed, and all other types as int64."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx_ir import DataType

from onnxfuse.errors import Unsupported
from onnxfuse.kernels.dtypes import BOOL, F64, I64, U64, in_registers
from onnxfuse.kernels.folds import Fold
from onnxfuse.kernels.functions.basic import absolute, at_least, at_most, convert, equal, is_nan, select, sqrt
from onnxfuse.kernels.functions.casts import cast
from onnxfuse.kernels.functions.division import divide
from onnxfuse.kernels.functions.exponential import exp_up_to_one, log
from onnxfuse.kernels.functions.power import power
from onnxfuse.kernels.ir import Value, const
from onnxfuse.kernels.ops.table import Role, tensor_op
from onnxfuse.kernels.sizes import HUGE, ONE, count, most
from onnxfuse.kernels.tensors import Tensor, each

type Axes = Sequence[int]
# Keeps the reduced axes, with size 1.
type Reducer = Callable[[Tensor, Axes], Tensor]


def as_type(x: Tensor, dtype: DataType) -> Tensor:
    """Unlike Cast, it does not round to a half."""
    return x if x.dtype == dtype else each(lambda x: cast(x, in_registers(dtype)), x, dtype=dtype)


def widened(x: Tensor) -> Tensor:
    return as_type(x, in_registers(x.dtype) if x.dtype.is_floating_point() else I64)


def _real(x: Tensor) -> Tensor:
    return widened(x) if x.dtype.is_floating_point() else as_type(x, F64)


def total(x: Tensor, axes: Axes) -> Tensor:
    return widened(x).reduced(Fold.SUM, axes)


def mean(x: Tensor, axes: Axes) -> Tensor:
    """ONNX leaves the mean of nothing undefined. It is 0, as in onnxruntime."""
    summed = as_type(total(x, axes), U64) if x.dtype == U64 else total(x, axes)
    elements = x.graph.known(most(count([x.shape[axis] for axis in axes]), ONE))
    return each(divide, summed, as_type(elements, summed.dtype))


def sum_of_squares(x: Tensor, axes: Axes) -> Tensor:
    return total(each(lambda x: x * x, widened(x)), axes)


def l1(x: Tensor, axes: Axes) -> Tensor:
    return total(each(absolute, x), axes)


def l2(x: Tensor, axes: Axes) -> Tensor:
    return each(sqrt, sum_of_squares(_real(x), axes))


def _extreme(x: Tensor, axes: Axes, largest: bool) -> Tensor:
    """Each order is a maximum's, after a flip that is its own inverse."""
    if x.dtype.is_floating_point():
        if largest:
            return widened(x).reduced(Fold.MAX, axes)
        return each(operator.neg, each(operator.neg, widened(x)).reduced(Fold.MAX, axes))
    bits = (0 if largest else -1) ^ (-(2**63) if x.dtype == U64 else 0)
    found = each(lambda x: x ^ bits, each(lambda x: x ^ bits, widened(x)).reduced(Fold.MAX, axes))
    if x.dtype in (I64, U64):
        return found
    # Over nothing, the result is the type's own limit.
    limits = (0, 1) if x.dtype == BOOL else (np.iinfo(x.dtype.numpy()).min, np.iinfo(x.dtype.numpy()).max)
    return each(lambda x: at_most(at_least(x, int(limits[0])), int(limits[1])), found)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    """An infinite peak is the result, and the sum then serves only to pass on a NaN."""
    x = _real(x)
    peak = x.reduced(Fold.PEAK, axes)
    below = x - each(lambda peak: select(absolute(peak) < np.inf, peak, 0), peak)
    return each(log, total(each(exp_up_to_one, below), axes)) + peak


_REDUCERS: dict[str, Reducer] = {
    "Sum": total,
    "Mean": mean,
    "Prod": lambda x, axes: widened(x).reduced(Fold.PRODUCT, axes),
    "Max": partial(_extreme, largest=True),
    "Min": partial(_extreme, largest=False),
    "L1": l1,
    "L2": l2,
    "SumSquare": sum_of_squares,
    "LogSum": lambda x, axes: each(log, total(_real(x), axes)),
    "LogSumExp": _log_sum_exp,
}


def _reduce(
    reducer: Reducer, x: Tensor, axes: Axes | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    axes = x.axes(axes or (() if noop_with_empty_axes else range(x.rank)))
    result = as_type(reducer(x, axes), x.dtype)
    return result if keepdims else result.squeezed(axes)


for _name, _reducer in _REDUCERS.items():
    tensor_op(f"Reduce{_name}", Role.TENSOR, Role.FIXED)(partial(_reduce, _reducer))


def _place_of_extreme(
    largest: bool, x: Tensor, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    """As in NumPy, a NaN is the extreme of any row that has one."""
    axes = x.axes([axis])
    x.graph.require(x.shape[axes[0]] > 0, "it has no elements to choose from")

    def rank(x: Value, extreme: Value, place: Value) -> Value:
        is_it = equal(x, extreme) | is_nan(x) if x.dtype.is_floating_point() else equal(x, extreme)
        return select(is_it, place if select_last_index else -place, -HUGE)

    ranks = each(rank, widened(x), _extreme(x, axes, largest), x.graph.along(x.shape, axes[0]), dtype=I64)
    result = each(absolute, ranks.reduced(Fold.MAX, axes))
    return result if keepdims else result.squeezed(axes)


tensor_op("ArgMax")(partial(_place_of_extreme, True))
tensor_op("ArgMin")(partial(_place_of_extreme, False))


@tensor_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return as_type(mean(x, range(2, x.rank)), x.dtype)


@tensor_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return as_type(_extreme(x, range(2, x.rank), largest=True), x.dtype)


@tensor_op("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, p: int = 2) -> Tensor:
    if p < 1:
        raise Unsupported("its p is not positive")
    powers = total(each(lambda x: power(absolute(x), const(p, x.dtype)), x), range(2, x.rank))
    return each(lambda x: convert(power(convert(x, F64), const(1 / p, F64)), x.dtype), powers, dtype=x.dtype)
