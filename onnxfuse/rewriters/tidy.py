"""Constant folding and common subexpressions, which onnxruntime cannot do once nodes are in a group."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnxfuse.rewriters.graphs import RANDOM, SMALL, is_op, operands, small_constant

# Every implementation of these gives the same bits, and no result is larger than its operands' product.
_FOLDED = {"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal", "Cast", "CastLike"}
_FOLDED |= {"Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_EXACT_TYPES = (np.float32, np.float64, np.int32, np.int64, np.bool_)
# onnxruntime matches a quantised op only if it has these to itself.
_NOT_SHARED = RANDOM | {"Constant", "QuantizeLinear", "DequantizeLinear"}
_PLAIN = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.FLOAT, ir.AttributeType.STRING)


def tidy(model: ir.Model) -> None:
    """The file never grows: only small constants are folded."""
    used = [value for graph in model.graphs() for value in graph.initializers.values() if value.uses()]
    for graph in list(model.graphs()):
        seen: dict[Hashable, ir.Node] = {}
        for node in graph:
            if node.domain or any(value.is_graph_output() for value in node.outputs):
                continue
            if node.op_type == "Identity" and operands(node):
                _replace(node, operands(node))
            elif not _fold(node, graph, model.opset_imports.get("", 1)) and (key := _key(node)):
                if (first := seen.setdefault(key, node)) is not node:
                    _replace(node, first.outputs)
                used += operands(node)
    remove_unused(model, used)


def remove_unused(model: ir.Model, candidates: Iterable[ir.Value]) -> None:
    """Remove the nodes that nothing needs, and those of the initializers in `candidates`."""
    candidates = list(candidates)
    for node in reversed(list(model.graph.all_nodes())):
        needed = [bool(value.uses() or value.is_graph_output()) for value in node.outputs]
        if (
            node.graph is None
            or node.domain not in ("", "com.microsoft")
            or is_op(node, "If", "Loop", "Scan")
        ):
            continue
        if not any(needed):
            candidates += operands(node)
            node.graph.remove(node, safe=True)
        elif is_op(node, "Dropout") and needed == [True, False]:
            node.resize_outputs(1)
    for value in candidates:
        unused = not (value.uses() or value.is_graph_input() or value.is_graph_output())
        if unused and value.is_initializer() and isinstance(value.graph, ir.Graph) and value.name:
            del value.graph.initializers[value.name]


def _replace(node: ir.Node, values: Iterable[ir.Value]) -> None:
    for old, new in zip(node.outputs, values, strict=False):
        # In an inner graph, the new value's name could be that of something else.
        if all(user.graph is node.graph for user in old.consumers()):
            old.replace_all_uses_with(new)


def _key(node: ir.Node) -> Hashable:
    """Equal for nodes that compute the same; None for a node that must stay its own."""
    if node.op_type in _NOT_SHARED or any(held.type not in _PLAIN for held in node.attributes.values()):
        return None
    inputs = [v if (c := small_constant(v)) is None else (c.dtype, c.shape, c.tobytes()) for v in node.inputs]
    attributes = sorted((name, repr(held.value)) for name, held in node.attributes.items())
    return node.op_type, *inputs, *attributes, tuple(bool(value.name) for value in node.outputs)


def _fold(node: ir.Node, graph: ir.Graph, opset: int) -> bool:
    if node.op_type not in _FOLDED or len(node.outputs) != 1:
        return False
    feeds = {value.name or "": small_constant(value) for value in operands(node)}
    if any(array is None or array.dtype not in _EXACT_TYPES for array in feeds.values()):
        return False
    try:
        with np.errstate(all="raise"):
            (result,) = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset}).run(None, feeds)
    except Exception:  # whatever is wrong with the node is for onnxruntime to report, if it ever runs it
        return False
    result = np.asarray(result)
    if result.size > SMALL or result.dtype not in _EXACT_TYPES:
        return False
    (old,) = node.outputs
    new = ir.Value(name=old.name, const_value=ir.tensor(result, name=old.name))
    old.replace_all_uses_with(new)
    graph.register_initializer(new)
    return True
