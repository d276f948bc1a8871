"""Constant folding and common subexpressions, which onnxruntime cannot do once nodes are in a group."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import onnx_ir as ir

from onnxfuse.rewriters.facts import Facts
from onnxfuse.rewriters.graphs import RANDOM, is_op, operands, small_constant

# onnxruntime matches a quantised op only if it has these to itself.
_NOT_SHARED = RANDOM | {"Constant", "QuantizeLinear", "DequantizeLinear"}
_PLAIN = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.FLOAT, ir.AttributeType.STRING)


def tidy(model: ir.Model, facts: Facts) -> None:
    """The file never grows: only small constants are folded."""
    used = [value for graph in model.graphs() for value in graph.initializers.values() if value.uses()]
    for graph in list(model.graphs()):
        seen: dict[Hashable, ir.Node] = {}
        for node in graph:
            if node.domain or any(value.is_graph_output() for value in node.outputs):
                continue
            if node.op_type == "Identity" and operands(node):
                _replace(node, operands(node))
            elif folded := _fold(node, graph, facts):
                used.append(folded)
            elif key := _key(node):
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


def _is_plain(held: ir.Attr) -> bool:
    return held.type in _PLAIN or (held.type == ir.AttributeType.TENSOR and held.as_tensor().size == 1)


def _spelt(held: ir.Attr) -> str:
    return repr(held.value if held.type in _PLAIN else (held.value.dtype, held.value.numpy().tolist()))


def _key(node: ir.Node) -> Hashable:
    """Equal for nodes that compute the same; None for a node that must stay its own."""
    if node.op_type in _NOT_SHARED or not all(map(_is_plain, node.attributes.values())):
        return None
    inputs = [v if (c := small_constant(v)) is None else (c.dtype, c.shape, c.tobytes()) for v in node.inputs]
    attributes = sorted((name, _spelt(held)) for name, held in node.attributes.items())
    return node.op_type, *inputs, *attributes, tuple(bool(value.name) for value in node.outputs)


def _fold(node: ir.Node, graph: ir.Graph, facts: Facts) -> ir.Value | None:
    """The initializer that takes the place of the node's result, if that is known."""
    old = node.outputs[0] if node.outputs else None
    if old not in facts or (content := facts[old].content) is None:
        return None
    new = ir.Value(name=old.name, const_value=ir.tensor(content, name=old.name))
    facts[new] = facts[old]
    old.replace_all_uses_with(new)
    graph.register_initializer(new)
    return new
