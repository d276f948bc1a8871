"""The results of nodes that give the same small tensor on every run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnxfuse.format.body import Array
from onnxfuse.rewriters.graphs import SMALL, attribute, is_op, operands, producer

# Every implementation of these gives the same bits, and no result is larger than its operands' product.
_FOLDED = {"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal"}
_FOLDED |= {"Cast", "CastLike", "Equal", "Where", "Not"}
_FOLDED |= {"Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_EXACT_TYPES = (np.float32, np.float64, np.int32, np.int64, np.bool_)
# Stands for a size that is not fixed.
_OPEN = -1

type Sizes = Callable[[ir.Value], Sequence[object] | None]


def folded(
    node: ir.Node, opset: int, content: Callable[[ir.Value], Array | None], sizes: Sizes
) -> Array | None:
    """`content` and `sizes` say what is proven of the operands."""
    if node.domain or len(node.outputs) != 1 or not operands(node):
        return None
    arrays = list(map(content, operands(node)))
    feeds = {value.name or "": array for value, array in zip(operands(node), arrays, strict=True)}
    if is_op(node, "Shape"):
        return _if_fixed(_measured(node, sizes))
    if is_op(node, "Size"):
        shape = _if_fixed(_measured(node, sizes))
        return None if shape is None else np.array(shape.prod())
    if is_op(node, "Gather", "Slice") and is_op(producer(node), "Shape"):
        # The sizes that it picks may be fixed where others are not.
        feeds[operands(node)[0].name or ""] = _measured(producer(node), sizes)
        return _if_fixed(_evaluated(node, opset, feeds))
    return _evaluated(node, opset, feeds) if _is_foldable(node, arrays) else None


def _is_foldable(node: ir.Node, arrays: Sequence[Array | None]) -> bool:
    """Some ops can make a huge tensor from small operands, so its size is weighed first."""
    if is_op(node, "Range"):
        return all(
            x is not None and x.dtype.kind == "i" and np.all(abs(x.astype(float)) <= SMALL) for x in arrays
        )
    if is_op(node, "ConstantOfShape", "Expand"):
        return arrays[-1] is not None and math.prod(arrays[-1].tolist()) <= SMALL
    return node.op_type in _FOLDED


def _if_fixed(sizes: Array | None) -> Array | None:
    return None if sizes is None or _OPEN in sizes else sizes


def _measured(shape: ir.Node | None, sizes: Sizes) -> Array | None:
    known = sizes(operands(shape)[0]) if shape else None
    if shape is None or known is None:
        return None
    wanted = known[attribute(shape, "start", 0) : attribute(shape, "end")]
    return np.array([size if isinstance(size, int) else _OPEN for size in wanted], np.int64)


def _evaluated(node: ir.Node, opset: int, feeds: dict[str, Array | None]) -> Array | None:
    if any(array is None or array.dtype not in _EXACT_TYPES for array in feeds.values()):
        return None
    # NumPy and ONNX differ on a backward slice that starts before the first element.
    if is_op(node, "Slice") and len(node.inputs) == 5 and node.inputs[4] is not None:
        data, starts, steps = (np.asarray(feeds[operands(node)[k].name or ""]) for k in (0, 1, -1))
        if (steps < 0).any() and (starts < -min(data.shape, default=0)).any():
            return None
    try:
        with np.errstate(all="raise"):
            (result,) = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset}).run(None, feeds)
    except Exception:  # whatever is wrong with the node is for onnxruntime to report, if it ever runs it
        return None
    result = np.array(result)
    return result if result.size <= SMALL and result.dtype in _EXACT_TYPES else None
