"""Shape arithmetic.

It joins no group: each group that needs some gets a copy, which its prologue evaluates.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir

from onnxfuse.rewriters.graphs import is_op, operands, reads, small_constant

# A longer chain, or one that measures more tensors, is cut: a group then takes its result as an input.
MAX_CONE = 96


class ShapeArithmetic:
    def __init__(self, graph: ir.Graph, is_evaluable: Callable[[ir.Node], bool]) -> None:
        # For each of its nodes, all that it is computed from, and itself.
        self._cones: dict[ir.Node, dict[ir.Node, None]] = {}
        for node in graph:
            given = [] if _measures(node) else [v for v in operands(node) if small_constant(v) is None]
            is_root = _measures(node) and not any(value in self for value in operands(node))
            if (given or is_root) and all(value in self for value in given):
                cone = {earlier: None for value in given for earlier in self._cone(value)} | {node: None}
                if len(cone) <= MAX_CONE and is_evaluable(node):
                    self._cones[node] = cone
        # For each Shape or Size, the other nodes that depend on it; None stands for the graph's outputs.
        self._users: dict[ir.Node, set[ir.Node | None]] = {
            node: set() for node in self._cones if _measures(node)
        }
        for node, cone in self._cones.items():
            users: list[ir.Node | None] = [
                n for v in node.outputs for n in v.consumers() if not self._follows(n)
            ]
            users += [None] * any(value.is_graph_output() for value in node.outputs)
            for root in filter(_measures, cone):
                self._users[root].update(users)

    def __contains__(self, item: ir.Node | ir.Value) -> bool:
        return (item.producer() if isinstance(item, ir.Value) else item) in self._cones

    def sources(self, node: ir.Node) -> Iterator[ir.Value]:
        """What a node reads, with each size replaced by the tensors that it is measured from."""
        for value in reads(node):
            if value in self:
                yield from (operands(root)[0] for root in self._cone(value) if _measures(root))
            else:
                yield value

    def copied_into(self, nodes: Collection[ir.Node]) -> list[ir.Node]:
        """What a group evaluates itself: all but the Shape of a tensor that it would not otherwise touch."""
        touched = {value for node in nodes for value in [*operands(node), *node.outputs]}
        cones = {
            n: None for node in nodes for value in operands(node) if value in self for n in self._cone(value)
        }
        return [node for node in cones if not _measures(node) or operands(node)[0] in touched]

    def is_needed_beyond(self, value: ir.Value, nodes: Collection[ir.Node]) -> bool:
        """Whether anything but these nodes needs a tensor, or its shape."""
        users = (user for node in value.consumers() for user in self._users.get(node, [node]))
        return value.is_graph_output() or any(user not in nodes for user in users)

    def _cone(self, value: ir.Value) -> Collection[ir.Node]:
        return self._cones[value.producer()]  # type: ignore[index]

    def _follows(self, node: ir.Node) -> bool:
        return node in self._cones and not _measures(node)


def _measures(node: ir.Node) -> bool:
    return is_op(node, "Shape", "Size")
