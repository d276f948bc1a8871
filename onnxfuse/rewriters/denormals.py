"""A respelling of weights: the denormals in a convolution's kernel become zeros.

Weight decay leaves them in the channels that training has given up. An Intel CPU takes a hundred cycles or
more over each product with one. docs/numerics.md gives the error.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfuse.format.body import Array
from onnxfuse.rewriters.graphs import constant, is_op

FLUSHED = "respelt with zeros for its denormal weights, which Intel CPUs are slow to multiply by"
LEAST_NORMAL = 2.0**-126
# A kernel with no weight this large is left alone, since its denormals might count for something.
ORDINARY = 2.0**-26

# A constant's elements, wherever they are stored.
type Reader = Callable[[ir.TensorProtocol], Array]


def flush(model: ir.Model, read: Reader, is_skipped: Callable[[ir.Node], bool]) -> dict[ir.Node, str]:
    """Returns the convolutions whose weights have changed, each with what was done."""

    def takes_as_kernel(node: ir.Node, position: int) -> bool:
        return is_op(node, "Conv", "ConvTranspose") and position == 1 and not is_skipped(node)

    changed: dict[ir.Node, str] = {}
    nodes = model.graph.all_nodes()
    kernels = [x for n in nodes for k, x in enumerate(n.inputs) if x is not None and takes_as_kernel(n, k)]
    for value in dict.fromkeys(kernels):
        tensor = constant(value)
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or value.is_graph_output():
            continue
        if not all(takes_as_kernel(*use) for use in value.uses()):
            continue
        weights = read(tensor)
        sizes = np.abs(weights)
        tiny = sizes < LEAST_NORMAL
        if weights[tiny].any() and sizes.max() >= ORDINARY:
            _replace(value, ir.tensor(np.where(tiny, 0, weights), name=tensor.name))
            changed |= dict.fromkeys(value.consumers(), FLUSHED)
    return changed


def _replace(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    if node := value.producer():
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))
    else:
        value.const_value = tensor
