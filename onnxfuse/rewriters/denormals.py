"""A respelling of weights: the denormals in a convolution's kernel and bias become zeros.

Weight decay leaves them in the channels that training has given up. An Intel CPU takes a hundred cycles or
more over each product with one. docs/numerics.md gives the error.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfuse.format.body import Array
from onnxfuse.rewriters.graphs import constant, is_op, operands, producer

FLUSHED = "respelt with zeros for its denormal weights, which Intel CPUs are slow to multiply by"
CONVOLUTIONS = ("Conv", "ConvTranspose")
LEAST_NORMAL = 2.0**-126
# A tensor with no weight this large is left alone, since its denormals might count for something.
ORDINARY = 2.0**-26

# A constant's elements, wherever they are stored.
type Reader = Callable[[ir.TensorProtocol], Array]


def flush(model: ir.Model, read: Reader, is_skipped: Callable[[ir.Node], bool]) -> dict[ir.Node, str]:
    """Returns the convolutions whose weights have changed, each with what was done."""
    changed: dict[ir.Node, str] = {}
    for value in dict.fromkeys(value for node in model.graph.all_nodes() for value in operands(node)):
        owners = [owner for use in value.uses() if (owner := _owner(*use)) and not is_skipped(owner)]
        tensor = constant(value) if len(owners) == len(value.uses()) else None
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or value.is_graph_output():
            continue
        weights = read(tensor)
        sizes = np.abs(weights)
        tiny = sizes < LEAST_NORMAL
        if weights[tiny].any() and sizes.max() >= ORDINARY:
            _replace(value, ir.tensor(np.where(tiny, 0, weights), name=tensor.name))
            changed |= dict.fromkeys(owners, FLUSHED)
    return changed


def _owner(node: ir.Node, position: int) -> ir.Node | None:
    """The convolution that has a node's operand as its kernel or its bias."""
    if is_op(node, "Add"):
        before = producer(node, 0 if position else 1)
        return before if is_op(before, *CONVOLUTIONS) else None
    return node if position and is_op(node, *CONVOLUTIONS) else None


def _replace(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    if node := value.producer():
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))
    else:
        value.const_value = tensor
