"""Questions about a graph that several rewriters ask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnxfuse.format.body import Array

# A constant of up to this many elements is cheap to read, to compare, and to write into the model.
SMALL = 64

RANDOM = frozenset(
    {
        "Bernoulli",
        "Dropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """A value's tensor, unless it is computed or a caller may override it."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if node is None:
        return value.const_value
    if (
        not is_op(node, "Constant")
        or len(node.attributes) != 1
        or not next(iter(node.attributes)).startswith("value")
    ):
        return None
    # The general way checks a tensor against a protocol, which takes a hundred times as long.
    return attribute(node, "value") if "value" in node.attributes else ir.convenience.get_const_tensor(value)


def small_constant(value: ir.Value | None) -> Array | None:
    tensor = constant(value)
    if tensor is None or tensor.size > SMALL or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor.numpy()


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether a node is one of these ops of the default domain."""
    return node is not None and node.domain == "" and node.op_type in op_types


def is_view(node: ir.Node | None) -> bool:
    """onnxruntime copies nothing for these."""
    return is_op(node, "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def permutation(transpose: ir.Node, rank: int) -> tuple[int, ...]:
    return tuple(attribute(transpose, "perm", reversed(range(rank))))


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def producer(node: ir.Node, position: int = 0) -> ir.Node | None:
    value = node.inputs[position] if position < len(node.inputs) else None
    return None if value is None else value.producer()


def only_consumer(node: ir.Node) -> ir.Node | None:
    """The one node that reads a node's first result, if nothing else does."""
    result = node.outputs[0]
    consumers = result.consumers()
    return consumers[0] if len(consumers) == 1 and not result.is_graph_output() else None


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for held in node.attributes.values():
        if held.type == ir.AttributeType.GRAPH:
            yield held.as_graph()
        elif held.type == ir.AttributeType.GRAPHS:
            yield from held.as_graphs()


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's operands, and all that the graphs inside it read."""
    yield from operands(node)
    for graph in subgraphs(node):
        yield from (value for inner in graph for value in reads(inner))
        yield from graph.outputs
