"""What an elementwise node must give, and by how much a right kernel may differ from that.

Each node may have the error that the numerics allow it. What that does to later nodes is found by evaluating
them at the ends of their operands' ranges, so cancellation and steps need no tolerance of their own. Where
the ends say too little, the element is unknown: its error is infinite, and it is not compared.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import ml_dtypes
import numpy as np
from onnx import helper

from onnxfuse.checking.reference import evaluate
from onnxfuse.format.body import Array, Step

ULPS = 4
_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))

# These have no poles or turns, so the ends of any range bound it.
_GENTLE = {
    "Add",
    "Sub",
    "Mul",
    "Neg",
    "Abs",
    "Relu",
    "Max",
    "Min",
    "Sum",
    "Mean",
    "Clip",
    "Where",
    "Identity",
}
_GENTLE |= {
    "Dropout",
    "LeakyRelu",
    "PRelu",
    "Less",
    "Greater",
    "LessOrEqual",
    "GreaterOrEqual",
    "Floor",
    "Ceil",
}
_RISING = {"Exp", "Tanh", "Sigmoid", "Erf"}
# These have one right answer.
_EXACT = _GENTLE | {"Div", "Sqrt", "Reciprocal", "Round", "Sign", "Mod", "ThresholdedRelu", "Shrink", "Equal"}
_EXACT |= {"IsNaN", "IsInf", "Cast", "CastLike", "BitCast"}
# These are formulas, which may also be as far off as a rounding of their operands would make them.
_GELUS = {"Gelu", "GeGLU", "BiasGelu", "FastGelu"}
_FORMULAS = _GELUS | {"BatchNormalization", "HardSigmoid", "Celu", "Swish", "SwiGLU", "QuickGelu"}
_PERIODIC = {"Sin", "Cos", "Tan"}
# Beyond this share of a value, its error is too large to follow through a curve.
_VAGUE = 0.01


class InvalidInputs(Exception):
    """The inputs make an integer divisor zero or put an index out of range, or may."""


@dataclass(frozen=True)
class Bounded:
    """`dtype` is the ONNX tensor's; `value` is in float32 if that is a half."""

    value: Array
    error: Array
    dtype: np.dtype[Any]

    @classmethod
    def exactly(cls, array: Array) -> Bounded:
        return cls(
            array.astype(np.float32) if array.dtype in _HALVES else array, np.zeros(array.shape), array.dtype
        )


def distance(a: Array, b: Array) -> Array:
    """Zero between equal values, NaNs among them; infinite between integers that differ."""
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.inf)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(abs(a.astype(np.float64) - b), nan=np.inf, posinf=np.inf)
    apart: Array = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)
    return apart


def elementwise(step: Step, operands: Sequence[Bounded | None]) -> list[Bounded]:
    op, given = step.op_type, [operand for operand in operands if operand]
    if op in ("Cast", "CastLike", "BitCast"):
        return [_cast(step, given)]
    first = given[op == "Where"]
    if op == "Pow" and first.error.any() and np.all(given[1].value == 2) and not given[1].error.any():
        base, error, _ = np.broadcast_arrays(first.value, first.error, given[1].value)
        twice = Bounded(base, error, first.dtype)
        (square,) = elementwise(replace(step, op_type="Mul", version=14), [twice, twice])
        return [loosened(square, ULPS)]
    if (
        op in ("Div", "Mod")
        and first.dtype.kind in "iu"
        and (given[1].error.any() or not given[1].value.all())
    ):
        raise InvalidInputs
    inexact = (op not in _EXACT and any(operand.value.dtype.kind == "f" for operand in given)) or op == "Erf"

    def run(arrays: Sequence[Array]) -> Array:
        widened = iter(a.astype(np.float64) if inexact and a.dtype.kind == "f" else a for a in arrays)
        return evaluate(step, [next(widened) if operand else None for operand in operands])[0]

    if op in _FORMULAS:
        given = [Bounded(x.value, x.error + 2 * ulp(x.value, first.value.dtype), x.dtype) for x in given]
    wide, error = _propagate(run, given, op)
    value = wide.astype(first.value.dtype) if inexact else wide
    if inexact:
        error = error + _own_error(op, wide, value, given)
    if op in ("Max", "Min", "Clip", "Relu", "Mod", "Sign", "Shrink") and value.dtype.kind == "f":
        # Nothing says which of two zeros these give.
        error = error + _aligned(
            value, _any(x.value == 0 for x in given[: 1 if op == "Clip" else None]) & (value == 0)
        ) * ulp(value)
    dtype = first.dtype if value.dtype == first.value.dtype else value.dtype
    return [Bounded(value, error, dtype), Bounded.exactly(np.ones(value.shape, bool))][: len(step.results)]


def _propagate(
    run: Callable[[Sequence[Array]], Array], given: Sequence[Bounded], op: str
) -> tuple[Array, Array]:
    """A node's result, and how far its operands' errors can move it."""
    centre = [operand.value for operand in given]
    result = run(centre)
    error = np.zeros(result.shape)
    loose = [k for k, operand in enumerate(given) if operand.error.any()]
    for k in loose:
        x = given[k]
        gentle = op in _GENTLE or op in _RISING or (op == "Div" and k == 0 and x.value.dtype.kind == "f")
        vague = np.isinf(x.error) | (not gentle and x.error > _VAGUE * abs(x.value.astype(np.float64)))
        if op in _PERIODIC:
            vague |= x.error > _VAGUE
        if op == "Mod":
            vague = vague | (x.error > (0 if k else _VAGUE * abs(centre[1].astype(np.float64))))
        if op == "Pow" and k == 1:  # only a whole exponent suits a negative base
            vague = vague | ((x.error > 0) & np.signbit(centre[0]))
        if op == "Equal":
            vague = (x.error > 0) & (distance(centre[0], centre[1]) <= 2 * x.error)
        if op == "Where" and k:
            vague = vague & (centre[0] == (k == 1))
        if op == "BatchNormalization" and k:
            vague = vague.reshape(vague.shape + (1,) * (result.ndim - 1 - vague.ndim))
        error = np.where(_aligned(result, vague), np.inf, error)
        if x.value.dtype.kind == "f":
            # Operands may be off all at once, so each goes as far as all would together.
            reach = np.where(np.isinf(x.error), 0, x.error) * len(loose)
            ends = (
                np.where(reach > 0, x.value + side * reach, x.value).astype(x.value.dtype) for side in (-1, 1)
            )
            error = error + np.maximum(
                *(distance(run([*centre[:k], end, *centre[k + 1 :]]), result) for end in ends)
            )
    if loose and result.dtype.kind == "f":
        # A change too small to show at the ends may still tip a rounding.
        touched = op == "BatchNormalization" or _any(_aligned(result, given[k].error > 0) for k in loose)
        error = np.where(touched, error + ulp(result), error)
        if op not in _GENTLE and op not in _FORMULAS:
            error = np.where(error > _VAGUE * np.maximum(abs(result), 1), np.inf, error)
    return result, error


def _own_error(op: str, wide: Array, value: Array, given: Sequence[Bounded]) -> Array:
    if value.dtype.kind != "f":
        return _out_of_range(wide, value.dtype)
    error = ULPS * ulp(value) * (2 if op in _FORMULAS or value.dtype == np.float64 else 1)
    if op in _GELUS:  # 1 + erf cancels, in ONNX's own formula
        factors = [abs(x.value.astype(np.float64)) for x in given]
        scale = factors[0] * factors[-1] if op == "GeGLU" else sum(factors)
        error = error + np.nan_to_num(scale * np.finfo(value.dtype).eps, nan=0, posinf=0)
    if op in _FORMULAS:
        # A part of the formula may overflow, or vanish, where the whole does not.
        extreme = _any(
            ~np.isfinite(x.value) | (abs(x.value) > 2.0**40)
            for x in given[: 1 if op == "BatchNormalization" else None]
        )
        error = np.where(extreme | ~np.isfinite(value), np.inf, error + np.finfo(value.dtype).tiny * 2.0**48)
    on_the_edge = abs(abs(wide) / np.finfo(value.dtype).max - 1) < 1e-5
    allowed: Array = np.where(on_the_edge, np.inf, error)
    return allowed


def _cast(step: Step, given: Sequence[Bounded]) -> Bounded:
    x = rounded(given[0])
    to = (
        given[1].dtype
        if step.op_type == "CastLike"
        else helper.tensor_dtype_to_np_dtype(cast(int, dict(step.attributes)["to"]))
    )
    if step.op_type == "BitCast":
        result = Bounded.exactly(x.value.astype(x.dtype).view(to))
        return Bounded(result.value, np.where((x.error > 0) | (x.value != x.value), np.inf, 0), to)
    value, error = _propagate(lambda arrays: Bounded.exactly(_convert(arrays[0], to)).value, [x], "Cast")
    if x.value.dtype.kind == "f" and to.kind in "iu":
        error = error + _out_of_range(x.value, to)
    if to in _HALVES and x.value.dtype != np.float32:  # one rounding or two
        error = error + ulp(value) * 2**16 * (value != x.value)
    return Bounded(value, error, to)


def _convert(array: Array, to: np.dtype[Any]) -> Array:
    return array.astype(np.float32).astype(to) if to in _HALVES else array.astype(to)


def rounded(x: Bounded) -> Bounded:
    """As its tensor would hold it."""
    if x.dtype not in _HALVES:
        return x
    value, error = _propagate(lambda arrays: arrays[0].astype(x.dtype).astype(np.float32), [x], "Identity")
    return Bounded(value, error, x.dtype)


def loosened(x: Bounded, ulps: float) -> Bounded:
    return replace(x, error=x.error + ulps * ulp(x.value)) if x.value.dtype.kind == "f" else x


def _out_of_range(real: Array, dtype: np.dtype[Any]) -> Array:
    """ONNX leaves undefined a float that the integer type cannot hold."""
    limits, whole = np.iinfo(dtype), np.trunc(real.astype(np.float64))
    return np.where((whole >= limits.min) & (whole < float(limits.max + 1)), 0, np.inf)


def ulp(array: Array, dtype: np.dtype[Any] | None = None) -> Array:
    spacing = np.spacing(abs(array).astype(dtype or array.dtype)).astype(np.float64)
    finite: Array = np.where(np.isfinite(spacing), spacing, 0)
    return finite


def _any(conditions: Any) -> Array:
    return np.asarray(sum(condition.astype(np.int8) for condition in conditions) > 0)


def _aligned(result: Array, condition: Array) -> Array:
    """A one-element operand, such as Clip's bound, may have more axes than the result."""
    return np.broadcast_to(condition.reshape(()) if condition.size == 1 else condition, result.shape)
