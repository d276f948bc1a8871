"""What reductions and norms must give.

A kernel may add in any order, so each total has an error of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxfuse.checking.bounds import Bounded, elementwise, loosened, ulp
from onnxfuse.format.body import Array, Step

type Axes = tuple[int, ...]


def _node(op: str, *operands: Bounded, **attributes: int) -> Bounded:
    return elementwise(Step("", op, 20, tuple(attributes.items()), (), (0,)), operands)[0]


def _like(number: float, x: Bounded) -> Bounded:
    return Bounded.exactly(np.asarray(number).astype(x.value.dtype))


def _changed(x: Bounded, change: Callable[[Array], Array]) -> Bounded:
    return Bounded(np.asarray(change(x.value)), change(np.asarray(x.error)), x.dtype)


def _as(x: Bounded, dtype: Any) -> Bounded:
    """Without the rounding of a half."""
    wide = Bounded.exactly(np.zeros((), dtype)).value
    if wide.dtype != x.value.dtype:
        x = _node("CastLike", replace(x, dtype=x.value.dtype), Bounded.exactly(wide))
    return replace(x, dtype=np.dtype(dtype))


def _wide(x: Bounded) -> Bounded:
    return x if x.value.dtype.kind == "f" else _as(x, np.uint64 if x.dtype == np.uint64 else np.int64)


def _real(x: Bounded) -> Bounded:
    return x if x.value.dtype.kind == "f" else _as(x, np.float64)


def _count(x: Bounded, axes: Axes) -> int:
    return math.prod(x.value.shape[axis] for axis in axes)


def _add(array: Array, axes: Axes) -> Array:
    return np.asarray(np.sum(array, axes, keepdims=True))


def _sum(x: Bounded, axes: Axes) -> Bounded:
    x = _wide(x)
    error = _add(x.error, axes)
    if x.value.dtype.kind != "f":
        return Bounded(_add(x.value, axes), error, x.dtype)
    limits, count = np.finfo(x.value.dtype), _count(x, axes)
    value = _add(x.value.astype(np.longdouble), axes).astype(x.value.dtype)
    size = _add(np.where(np.isfinite(x.value), abs(x.value), 0).astype(np.float64), axes)
    error = error + min(count, 8 + 2 * math.sqrt(count)) * limits.eps * size + ulp(value)
    return Bounded(value, np.where(size > limits.max / 2, np.inf, error), x.dtype)


def _mean(x: Bounded, axes: Axes) -> Bounded:
    total = _sum(x, axes)
    return _node("Div", total, _like(max(_count(x, axes), 1), total))


def _product(x: Bounded, axes: Axes) -> Bounded:
    x = _wide(x)
    if x.value.dtype.kind != "f":
        return Bounded(np.asarray(np.prod(x.value, axes, keepdims=True)), _add(x.error, axes), x.dtype)
    limits, size = np.finfo(x.value.dtype), abs(x.value.astype(np.float64))
    value = np.asarray(np.prod(x.value.astype(np.longdouble), axes, keepdims=True)).astype(x.value.dtype)
    share = _add(np.where(x.error > 0, x.error / size, 0) + limits.eps, axes)
    # In some order, a part of the product may overflow or vanish.
    exponents = np.nan_to_num(np.log2(size), nan=0, posinf=0, neginf=0)
    reach = np.maximum(_add(np.maximum(exponents, 0), axes), _add(np.maximum(-exponents, 0), axes))
    error = np.where(np.isfinite(value), 2 * share * abs(value), 0)
    return Bounded(value, np.where((reach > limits.maxexp - 8) | ~(share < 0.01), np.inf, error), x.dtype)


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)


def _extreme(x: Bounded, axes: Axes, largest: bool = True) -> Bounded:
    lowest, highest = _limits(x.value.dtype)
    choose, of_nothing = (np.max, lowest) if largest else (np.min, highest)
    value = np.asarray(choose(x.value, axes, keepdims=True, initial=of_nothing))
    error = np.max(x.error, axes, keepdims=True, initial=0)
    # Nothing says which of two zeros it gives.
    return Bounded(value, error + (value == 0) * ulp(value) if value.dtype.kind == "f" else error, x.dtype)


def _squares(x: Bounded, axes: Axes) -> Bounded:
    return _sum(_node("Mul", _wide(x), _wide(x)), axes)


def _log_sum_exp(x: Bounded, axes: Axes) -> Bounded:
    x = _real(x)
    peak = np.asarray(np.fmax.reduce(x.value, axes, keepdims=True, initial=-np.inf))
    shift = Bounded(
        np.where(np.isfinite(peak), peak, 0), np.max(x.error, axes, keepdims=True, initial=0), x.dtype
    )
    return _node("Add", _node("Log", _sum(_node("Exp", _node("Sub", x, shift)), axes)), shift)


_REDUCERS: dict[str, Callable[[Bounded, Axes], Bounded]] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": _product,
    "Max": _extreme,
    "Min": partial(_extreme, largest=False),
    "L1": lambda x, axes: _sum(_node("Abs", x), axes),
    "L2": lambda x, axes: _node("Sqrt", _squares(_real(x), axes)),
    "SumSquare": _squares,
    "LogSum": lambda x, axes: _node("Log", _sum(_real(x), axes)),
    "LogSumExp": _log_sum_exp,
}


def _reduce(
    name: str, x: Bounded, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Bounded:
    named = np.ravel(axes.value if isinstance(axes, Bounded) else axes).tolist()
    chosen = tuple(
        {axis % x.value.ndim for axis in named} or (() if noop_with_empty_axes else range(x.value.ndim))
    )
    result = _as(_REDUCERS[name](x, chosen), x.dtype)
    return result if keepdims else _changed(result, lambda array: array.squeeze(chosen))


def _place(largest: bool, x: Bounded, axis: int, keepdims: int, select_last_index: int = 0) -> Bounded:
    """Any index may be right where another element is within the errors of the extreme."""
    values = np.flip(x.value, axis) if select_last_index else x.value
    found = (np.argmax if largest else np.argmin)(values, axis, keepdims=True)
    found = x.value.shape[axis] - 1 - found if select_last_index else found
    errors = np.broadcast_to(x.error, x.value.shape)
    slack = errors + np.take_along_axis(errors, found, axis)
    gaps = abs(np.float64(x.value) - np.take_along_axis(x.value, found, axis))
    rivals = (slack > 0) & ~(gaps > slack) & (np.indices(errors.shape)[axis] != found)
    result = Bounded(found, np.where(rivals.any(axis, keepdims=True), np.inf, 0), np.dtype(np.int64))
    return result if keepdims else _changed(result, lambda array: array.squeeze(axis))


def _from(x: Bounded, axis: int) -> Axes:
    return tuple(range(x.value.ndim))[axis:]


def _softmax(version: int, is_log: bool, x: Bounded, axis: int) -> Bounded:
    axes = _from(x, axis)[: 1 if version >= 13 else None]
    shifted = _node("Sub", x, _extreme(x, axes))
    total = _sum(weights := _node("Exp", shifted), axes)
    return _node("Sub", shifted, _node("Log", total)) if is_log else loosened(_node("Div", weights, total), 3)


def _norm(
    x: Bounded, axes: Axes, epsilon: float, scale: Bounded, bias: Bounded | None, centred: bool
) -> list[Bounded]:
    """With the mean and the inverse deviation."""
    mean = _mean(x, axes)
    x = _node("Sub", x, mean) if centred else x
    variance = _node("Add", _mean(_node("Mul", x, x), axes), _like(epsilon, x))
    inverse = _node("Reciprocal", _node("Sqrt", variance))
    y = loosened(_node("Mul", _node("Mul", x, inverse), _as(scale, x.dtype)), 2)
    if bias is not None:  # with no rounding between them, a product may overflow where its sum does not
        y = _node("Add", replace(y, error=np.where(np.isinf(y.value), np.inf, y.error)), _as(bias, x.dtype))
    return [y, mean, inverse]


def _layer(
    centred: bool,
    x: Bounded,
    scale: Bounded,
    bias: Any = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Bounded]:
    y, *statistics = _norm(x, _from(x, axis), epsilon, scale, bias, centred)
    stashed = [_as(statistic, np.float32 if stash_type == 1 else np.float64) for statistic in statistics]
    return [y, *stashed] if centred else [_as(y, scale.dtype), stashed[1]]


def _skip(
    x: Bounded, skip: Bounded, gamma: Bounded, beta: Any = None, bias: Any = None, epsilon: float = 1e-12
) -> Any:
    summed = _node("Sum", *filter(None, [x, skip, bias]))
    return [*_layer(True, summed, gamma, beta, epsilon=epsilon), summed]


def _skip_rms(x: Bounded, skip: Bounded, gamma: Bounded, bias: Any = None, epsilon: float = 1e-12) -> Any:
    summed = _node("Sum", *filter(None, [x, skip, bias]))
    y, inverse = _layer(False, summed, gamma, epsilon=epsilon)
    return [y, Bounded.exactly(np.zeros_like(inverse.value)), inverse, summed]


def _instance(x: Bounded, scale: Bounded, bias: Bounded, epsilon: float) -> Bounded:
    lined_up = (
        _changed(p, lambda a: a.reshape(a.shape + (1,) * (x.value.ndim - 1 - a.ndim))) for p in (scale, bias)
    )
    return _norm(x, _from(x, 2), epsilon, next(lined_up), next(lined_up), True)[0]


def _group(
    version: int, x: Bounded, scale: Bounded, bias: Bounded, num_groups: int, epsilon: float, **_: int
) -> Bounded:
    batch, channels, *rest = x.value.shape
    split = num_groups, channels // num_groups
    scale, bias = (
        _changed(p, lambda a: a.reshape(split if version >= 21 else num_groups)) for p in (scale, bias)
    )
    y = _instance(_changed(x, lambda array: array.reshape(batch, *split, *rest)), scale, bias, epsilon)
    return _changed(y, lambda array: array.reshape(x.value.shape))


def _lp_norm(x: Bounded, axis: int, p: int) -> Bounded:
    norm = _REDUCERS[f"L{p}"](x, (axis,))
    return _node(
        "Where", _node("Equal", norm, _like(0, x)), replace(_like(0, x), dtype=x.dtype), _node("Div", x, norm)
    )


def _lp_pool(x: Bounded, p: int = 2) -> Bounded:
    total = _as(_sum(_node("Pow", _node("Abs", x), _like(p, x)), _from(x, 2)), np.float64)
    return loosened(_as(_node("Pow", total, _like(1 / p, total)), x.dtype), 1)


OPS: dict[str, Callable[..., Any]] = {
    **{f"Reduce{name}": partial(_reduce, name) for name in _REDUCERS},
    "ArgMax": partial(_place, True),
    "ArgMin": partial(_place, False),
    "GlobalAveragePool": lambda x: _mean(x, _from(x, 2)),
    "GlobalMaxPool": lambda x: _extreme(x, _from(x, 2)),
    "GlobalLpPool": _lp_pool,
    "Softmax": lambda version, x, axis: _softmax(version, False, x, axis),
    "LogSoftmax": lambda version, x, axis: _softmax(version, True, x, axis),
    "LayerNormalization": partial(_layer, True),
    "RMSNormalization": partial(_layer, False),
    "SimplifiedLayerNormalization": partial(_layer, False),
    "SkipLayerNormalization": _skip,
    "SkipSimplifiedLayerNormalization": _skip_rms,
    "InstanceNormalization": _instance,
    "GroupNormalization": _group,
    "LpNormalization": _lp_norm,
}


def reduced(step: Step, operands: Sequence[Bounded | None]) -> list[Bounded]:
    version = [step.version] if step.op_type in ("Softmax", "LogSoftmax", "GroupNormalization") else []
    results = OPS[step.op_type](*version, *operands, **dict(step.attributes))
    return results if isinstance(results, list) else [results]
