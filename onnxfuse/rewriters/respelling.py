"""Patterns that onnxruntime runs faster than any group would, once they are spelt its way.

These are the only rewrites that change a result's last bits. docs/numerics.md gives each one's error.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfuse.rewriters.facts import Facts
from onnxfuse.rewriters.graphs import attribute, constant, is_op, only_consumer, operands, small_constant

HARD_SWISH = "respelt as x * HardSigmoid(x), which onnxruntime runs in the layout of its convolutions"


def respell(model: ir.Model, facts: Facts, is_skipped: Callable[[ir.Node], bool]) -> dict[ir.Node, str]:
    """Returns the new nodes, each with what was done. The old ones are left for tidying."""
    made: dict[ir.Node, str] = {}
    for add in list(model.graph.all_nodes()):
        x = _other(add, "Add", 3)
        fact = facts.get(x) if x is not None else None
        if x is None or fact is None or (fact.rank, fact.dtype) != (4, ir.DataType.FLOAT):
            continue
        nodes = _hard_swish(add, x) if _follows_conv(x) else []
        if not nodes or any(map(is_skipped, nodes)) or add.graph is None:
            continue
        clip, last = nodes[1], nodes[-1]
        gate = ir.node("HardSigmoid", [x], {"alpha": 1 / 6, "beta": 0.5}, name=clip.name)
        product = ir.node("Mul", [x, gate.outputs[0]], name=last.name)
        add.graph.insert_after(last, [gate, product])
        for old, new in (clip.outputs[0], gate.outputs[0]), (last.outputs[0], product.outputs[0]):
            new.name, new.type, new.shape, facts[new] = old.name, old.type, old.shape, fact
        last.outputs[0].replace_all_uses_with(product.outputs[0], replace_graph_outputs=True)
        made |= {gate: HARD_SWISH, product: HARD_SWISH}
    return made


def _equals(value: ir.Value | None, number: float) -> bool:
    array = small_constant(value)
    return array is not None and array.size == 1 and array.ndim <= 4 and array.item() == np.float32(number)


def _other(node: ir.Node | None, op_type: str, number: float) -> ir.Value | None:
    """The operand that a node combines with this number."""
    if node is None or not is_op(node, op_type) or len(node.inputs) != 2:
        return None
    a, b = node.inputs
    return a if _equals(b, number) else b if _equals(a, number) and op_type != "Div" else None


def _follows_conv(x: ir.Value) -> bool:
    node = x.producer()
    while node and is_op(node, "BatchNormalization", "Add", "Mul"):
        varying = [value for value in operands(node) if constant(value) is None]
        node = varying[0].producer() if len(varying) == 1 else None
    return is_op(node, "Conv")


def _hard_swish(add: ir.Node, x: ir.Value) -> list[ir.Node]:
    """The nodes of x * Clip(x + 3, 0, 6) / 6, with the product and the sixth in either order."""
    clip = only_consumer(add)
    if clip is None or not is_op(clip, "Clip") or clip.inputs[0] is not add.outputs[0]:
        return []
    by_inputs = len(clip.inputs) == 3 and _equals(clip.inputs[1], 0) and _equals(clip.inputs[2], 6)
    by_attributes = (attribute(clip, "min"), attribute(clip, "max")) == (0, 6)
    third = only_consumer(clip) if by_inputs or by_attributes else None
    fourth = third and only_consumer(third)
    if third is None or fourth is None:
        return []
    for product, sixth in (third, fourth), (fourth, third):
        if (
            is_op(product, "Mul")
            and x in product.inputs
            and (_other(sixth, "Div", 6) or _other(sixth, "Mul", 1 / 6))
        ):
            return [add, clip, third, fourth]
    return []
