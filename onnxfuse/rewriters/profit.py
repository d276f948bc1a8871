"""Whether a legal group is faster than its nodes under onnxruntime. All times are in nanoseconds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse.estimates import Estimate
from onnxfuse.rewriters.facts import Facts
from onnxfuse.rewriters.graphs import (
    attribute,
    is_op,
    is_view,
    only_consumer,
    operands,
    permutation,
    producer,
    small_constant,
)
from onnxfuse.rewriters.host import is_free

# A node's fixed cost under onnxruntime, which is a group's too.
CALL = 300
# What each further pass adds to a group's.
PASS = 150
# What onnxruntime spends on each row that it handles apart, beyond its elements.
ROW = 4
# Reading or writing a byte that is in a shared cache.
BYTE = 0.02
# What fetching an element on its own adds.
SCATTERED = 1.2
# A tensor of more bytes than this does not stay in a core's own cache for long.
BULKY = 2**18
# A group must seem this many times faster: less is within the error of these figures.
WORTHWHILE = 1.3
# The float32 ops that onnxruntime computes slowly, and the least that an element then loses.
SLOW_ON_HOST = {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"}
SLOW_ON_HOST |= {"Softplus", "Mish", "Pow", "Log", "Elu", "Selu", "Celu", "Sign", "Shrink"}
SLOWNESS = 0.5
# The ops that move their bytes slower than a kernel does, and by at least what factor.
SLOW_MOVERS = {
    **dict.fromkeys(["Transpose", "Pad", "Expand", "LeakyRelu", "HardSwish", "BiasGelu"], 1.5),
    **dict.fromkeys(["InstanceNormalization", "LayerNormalization"], 1.5),
    **dict.fromkeys(["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd", "LpNormalization"], 2),
    **dict.fromkeys(
        ["DepthToSpace", "SpaceToDepth", "ReduceLogSumExp", "SkipLayerNormalization", "Where"], 4
    ),
}
# The same for a binary op that broadcasts, and for a reduction or a Softmax across the innermost axis,
# or along one of a few channels, which a kernel parts by shuffles.
BROADCASTING, ACROSS = 1.5, 2
FEW_CHANNELS = 4


def saves_a_launch(nodes: Sequence[ir.Node], estimate: Estimate) -> bool:
    """On a GPU each node is a launch and a trip through memory, and onnxruntime has every type natively."""
    return sum(not (is_free(node) or is_view(node)) for node in nodes) > estimate.nests


def saves_time(
    nodes: Sequence[ir.Node],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    estimate: Estimate,
    facts: Facts,
) -> bool:
    """On the CPU."""
    paid = [node for node in nodes if not (is_free(node) or _is_put_off(node))]
    host = sum(CALL + BYTE * _slowness(node, facts) * bytes_moved(node, facts) for node in paid)
    host += ROW * sum(_rows(node, facts) for node in paid)
    host += SLOWNESS * sum(facts[node.outputs[0]].elements for node in paid if _is_slow(node, facts))
    # onnxruntime runs float16 nodes in float32, with no casts between them. It needs one next to a group,
    # which moves the float16 tensor and its float32 copy: three times the bytes.
    edges = [value for value in inputs if value.producer()] + [value for value in outputs if value.uses()]
    casts = sum(CALL + 3 * BYTE * facts[v].bytes for v in edges if facts[v].dtype == ir.DataType.FLOAT16)
    own = CALL + PASS * (estimate.passes - 1) + BYTE * estimate.bytes + SCATTERED * estimate.scattered
    return host > WORTHWHILE * own + casts


def bytes_moved(node: ir.Node, facts: Facts) -> float:
    written = sum(facts[value].bytes for value in node.outputs if value in facts)
    if is_op(node, "Slice", "Gather", "GatherElements"):
        return 2 * written
    return 0 if is_view(node) else written + sum(facts[value].bytes for value in set(operands(node)))


def _is_put_off(node: ir.Node | None) -> bool:
    """onnxruntime merges a Transpose with the next, and moves it past a reduction, where little is left."""
    reader = only_consumer(node) if node and is_op(node, "Transpose") else None
    return reader is not None and (is_op(reader, "Transpose") or reader.op_type.startswith("Reduce"))


def _slowness(node: ir.Node, facts: Facts) -> float:
    if _broadcast_rows(node, facts):
        return BROADCASTING
    return ACROSS if _reduces_awkwardly(node, facts) else SLOW_MOVERS.get(node.op_type, 1)


def _reduction(node: ir.Node, facts: Facts) -> tuple[tuple[int, ...], list[int]] | None:
    """The sizes before a reduction or a Softmax, as they lie in memory, and the axes that it takes."""
    if is_op(node, "Softmax", "LogSoftmax") and (node.graph and node.graph.opset_imports.get("", 0) >= 13):
        axes = [attribute(node, "axis", -1)]
    elif node.op_type.startswith("Reduce"):
        given = small_constant(node.inputs[1]) if len(node.inputs) > 1 else None
        axes = attribute(node, "axes", []) if given is None else given.ravel().tolist()
    else:
        return None
    sizes = facts[operands(node)[0]].typical
    if not (axes and sizes):
        return None
    if (before := producer(node)) and _is_put_off(before):
        order = permutation(before, len(sizes))
        axes, sizes = [order[axis] for axis in axes], tuple(sizes[k] for k in np.argsort(order))
    return sizes, sorted(axis % len(sizes) for axis in axes)


def _reduces_awkwardly(node: ir.Node, facts: Facts) -> bool:
    """Whether it keeps the innermost axis, or reduces rows of a few channels."""
    if not (reduction := _reduction(node, facts)):
        return False
    sizes, axes = reduction
    if math.prod(sizes[axes[-1] + 1 :]) == 1:
        return 1 < math.prod(sizes[axis] for axis in axes) <= FEW_CHANNELS
    # onnxruntime has a fast loop for these over the middle axes.
    is_middle = math.prod(sizes[: axes[0]]) > 1
    return not (is_middle and is_op(node, "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"))


def _rows(node: ir.Node, facts: Facts) -> float:
    """How many runs of elements onnxruntime handles one at a time."""
    if is_op(node, "Gather"):
        sizes = facts[operands(node)[0]].typical
        run = math.prod(sizes[attribute(node, "axis", 0) :][1:])
        return facts[node.outputs[0]].elements / max(run, 1)
    if is_op(node, "Concat"):
        return len(node.inputs) * math.prod(facts[node.outputs[0]].typical[: attribute(node, "axis", 1)])
    if is_op(node, "Tile"):
        sizes = facts[operands(node)[0]].typical
        # Along the first two axes, it copies whole blocks.
        return math.prod(sizes[:-1]) if facts[node.outputs[0]].typical[2:] != sizes[2:] else 0
    if is_op(node, "ReduceSum", "ReduceMean") and (reduction := _reduction(node, facts)):
        sizes, axes = reduction
        return math.prod(sizes[: axes[-1] + 1]) if math.prod(sizes[axes[-1] + 1 :]) > 1 else 0
    return _broadcast_rows(node, facts)


def _broadcast_rows(node: ir.Node, facts: Facts) -> float:
    """Zero unless a binary op's operands differ in shape, and neither is one number."""
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return 0
    result = facts[node.outputs[0]]
    a, b = ((1,) * (result.rank - facts[v].rank) + facts[v].typical for v in operands(node))
    kinds = [(x == 1, y == 1, size) for x, y, size in zip(a, b, result.typical, strict=True) if size > 1]
    runs = [math.prod(size for *_, size in run) for _, run in itertools.groupby(kinds, lambda kind: kind[:2])]
    return math.prod(runs[:-1]) if len(runs) > 1 else 0


def _is_slow(node: ir.Node, facts: Facts) -> bool:
    exponent = small_constant(node.inputs[-1]) if node.op_type == "Pow" else None
    if exponent is not None and exponent.size == 1 and exponent.item() in (2, 3):
        return False
    return node.op_type in SLOW_ON_HOST and facts[node.outputs[0]].dtype == ir.DataType.FLOAT
