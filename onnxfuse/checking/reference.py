"""One ONNX node on NumPy arrays: onnx.reference, but for the ops that it lacks or gets wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnxfuse.format.body import Array, Step, as_attributes

_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _swish(x: Array, alpha: float = 1.0) -> Any:
    return x / (1 + np.exp(-alpha * x))


def _gelu(x: Array, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return x * (0.5 * _erfc(-x / math.sqrt(2)))


def _batch_normalization(x: Array, *statistics: Array, epsilon: float, **_: Any) -> Any:
    scale, bias, mean, variance = (s.reshape(s.shape + (1,) * (x.ndim - 1 - s.ndim)) for s in statistics)
    return (x - mean) / np.sqrt(variance + epsilon) * scale + bias


def _pow(x: Array, y: Array) -> Any:
    if x.dtype.kind == "f" or y.dtype.kind == "f":
        return np.float_power(x, y)  # np.power takes a square root for 0.5, which differs at -inf
    wrapped = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    return np.where((y < 0) & (abs(x) != 1), 0, wrapped).astype(x.dtype)


_OVERRIDES: dict[str, Callable[..., Any]] = {
    # The reference computes erf in float32.
    "Erf": _erf,
    "Gelu": _gelu,
    "GeGLU": lambda gate, value, approximate: _gelu(gate, approximate) * value,
    # It rounds the sixth to float32.
    "HardSwish": lambda x: x * np.clip((x + 3) / 6, 0, 1),
    # It normalises by the batch's own statistics at some opsets.
    "BatchNormalization": _batch_normalization,
    # It refuses negative integer exponents, and a slope or a gate that broadcasts both ways.
    "Pow": _pow,
    "PRelu": lambda x, slope: np.where(x > 0, x, x * slope),
    "SwiGLU": lambda gate, value, alpha: _swish(gate, alpha) * value,
    "BiasGelu": lambda x, bias: _gelu(x + bias),
    "FastGelu": lambda x, bias=0: _gelu(x + bias, "tanh"),
    "QuickGelu": lambda x, alpha=1.702: _swish(x, alpha),
    # It accumulates in place, so the first operand would have to be the largest.
    "Mean": lambda first, *others: sum(others, first) / first.dtype.type(1 + len(others)),
    "Sum": lambda first, *others: sum(others, first),
    # It lets bounds of one element add axes.
    "Clip": lambda x, min=None, max=None: np.clip(x, *(_bound(b, x) for b in (min, max))),
}


def _bound(bound: Any, x: Array) -> Any:
    return None if bound is None else np.asarray(bound, x.dtype).reshape(())


def evaluate(step: Step, operands: Sequence[Array | None]) -> list[Array]:
    """Of an elementwise op."""
    with np.errstate(all="ignore"):
        if step.op_type in _OVERRIDES:
            return [np.asarray(_OVERRIDES[step.op_type](*operands, **dict(step.attributes)))]
        # Some of the reference's ops fail on scalars.
        results = by_reference(step, [None if array is None else np.atleast_1d(array) for array in operands])
        scalar = all(array is None or array.ndim == 0 for array in operands)
        return [np.squeeze(result) if scalar else result for result in results]


def by_reference(step: Step, operands: Sequence[Array | None]) -> list[Array]:
    dtypes = tuple(None if array is None else array.dtype for array in operands)
    evaluator = _evaluator(replace(step, operands=(), results=tuple(range(len(step.results)))), dtypes)
    feeds = {f"x{k}": array for k, array in enumerate(operands) if array is not None}
    return list(map(np.asarray, evaluator.run(None, feeds)))


@lru_cache(maxsize=1024)
def _evaluator(step: Step, dtypes: tuple[np.dtype[Any] | None, ...]) -> ReferenceEvaluator:
    names = ["" if dtype is None else f"x{k}" for k, dtype in enumerate(dtypes)]
    results = [f"y{k}" for k in step.results]
    node = helper.make_node(step.op_type, names, results)
    node.attribute.extend(map(ir.serde.serialize_attribute, as_attributes(step)))
    typed = [(name, dtype) for name, dtype in zip(names, dtypes, strict=True) if dtype is not None]
    inputs = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(d), None) for n, d in typed]
    graph = helper.make_graph([node], "step", inputs, [onnx.ValueInfoProto(name=name) for name in results])
    return ReferenceEvaluator(graph, opsets={"": step.version})
