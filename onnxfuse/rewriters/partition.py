"""Maximal groups of fusible nodes that leave the graph acyclic, in near-linear time.

Parts of the graph are kept in a topological order as they merge. Two can merge unless a path joins them
through a third, and such a path stays between them in that order, so the search for it is short.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse.format.body import MAX_INPUTS, MAX_NODES
from onnxfuse.rewriters.arithmetic import ShapeArithmetic
from onnxfuse.rewriters.graphs import operands

# A search that has followed this many edges gives up, and the two parts stay apart.
SEARCH_LIMIT = 2000


@dataclass(eq=False)
class _Part:
    place: tuple[int, ...]
    nodes: list[ir.Node]
    inputs: set[ir.Value]
    readers: list[ir.Node] = field(default_factory=list)
    # The readers whose shapes depend on its elements. They need it finished before they can start.
    waiting: list[ir.Node] = field(default_factory=list)


def partition(
    graph: ir.Graph,
    fusible: Mapping[ir.Node, Sequence[ir.Value]],
    arithmetic: ShapeArithmetic,
    is_input: Callable[[ir.Value], bool],
    shape_of: Callable[[ir.Node, ir.Value], Hashable],
    is_bulky: Callable[[ir.Value], bool],
) -> list[list[ir.Node]]:
    """Each fusible node is in one group. `fusible` has, for each, the operands that the host must read.

    `is_input` is false for a value that a kernel would embed.

    Nodes merge with their producers. Then groups merge that read one value to make results of one shape;
    `shape_of` gives that shape for a node and its operand, or None if sharing the read is not worth it.
    Two that each have a bulky input of their own stay apart: one of those would wait, out of the cache, for
    the other to be made.
    """
    parts = _Parts(graph, fusible, arithmetic, is_input)
    nodes = [node for node in graph if node in fusible]
    for node in nodes:
        for value in operands(node):
            if (source := value.producer()) in fusible and source in parts.of:
                parts.merge(source, node)

    last_reader: dict[Hashable, ir.Node] = {}
    for node in nodes:
        for value in operands(node):
            if is_input(value) and (key := shape_of(node, value)) is not None:
                sibling = last_reader.get((value, key), node)
                a, b = parts.of[sibling].inputs, parts.of[node].inputs
                if not (any(map(is_bulky, a - b)) and any(map(is_bulky, b - a))):
                    parts.merge(sibling, node)
                last_reader[value, key] = node

    groups: dict[_Part, list[ir.Node]] = {}
    for node in nodes:
        groups.setdefault(parts.of[node], []).append(node)
    return list(groups.values())


class _Parts:
    def __init__(
        self,
        graph: ir.Graph,
        fusible: Mapping[ir.Node, Sequence[ir.Value]],
        arithmetic: ShapeArithmetic,
        is_input: Callable[[ir.Value], bool],
    ) -> None:
        self.of: dict[ir.Node, _Part] = {}
        self._moves = itertools.count(0, -1)
        for place, node in enumerate(node for node in graph if node not in arithmetic):
            sources = list(arithmetic.sources(node))
            self.of[node] = _Part(
                (place,), [node], set(filter(is_input, sources)) if node in fusible else set()
            )
            for source in dict.fromkeys(value.producer() for value in sources):
                if source in self.of:
                    self.of[source].readers.append(node)
            for source in (value.producer() for value in fusible.get(node, ())):
                if source in self.of:
                    self.of[source].waiting.append(node)

    def merge(self, a: ir.Node, b: ir.Node) -> None:
        early, late = sorted([self.of[a], self.of[b]], key=lambda part: part.place)
        if early is late or len(early.nodes) + len(late.nodes) > MAX_NODES:
            return
        if any(self.of[node] is late for node in early.waiting):
            return
        made = {value for node in early.nodes for value in node.outputs}
        inputs = early.inputs | (late.inputs - made)
        if len(inputs) > MAX_INPUTS or (between := self._between(early, late)) is None:
            return
        # What follows from the early part moves to just after the merged one, ahead of earlier such moves.
        move = next(self._moves)
        for rank, part in enumerate(sorted(between, key=lambda part: part.place)):
            part.place = (*late.place, move, rank)
        late.nodes += early.nodes
        late.waiting += early.waiting
        late.inputs = inputs
        self.of.update(dict.fromkeys(early.nodes, late))
        late.readers = [node for node in early.readers + late.readers if self.of[node] is not late]

    def _between(self, early: _Part, late: _Part) -> set[_Part] | None:
        """The parts that follow from `early` and come before `late`; None if one may lead to `late`."""
        found: set[_Part] = set()
        stack, budget = [early], SEARCH_LIMIT
        while stack:
            part = stack.pop()
            budget -= len(part.readers) if part is not early else 0
            for following in self._following(part):
                if budget < 0 or (following is late and part is not early):
                    return None
                if following.place < late.place and following not in found:
                    found.add(following)
                    stack.append(following)
        return found

    def _following(self, part: _Part) -> Iterator[_Part]:
        return (self.of[node] for node in part.readers)
