"""Chooses a graph's groups, from what is legal, what onnxruntime does better, and what is profitable."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse.devices import Device
from onnxfuse.errors import Unsupported
from onnxfuse.format.groups import label
from onnxfuse.rewriters.arithmetic import ShapeArithmetic
from onnxfuse.rewriters.graphs import constant, is_op, is_view, operands, small_constant
from onnxfuse.rewriters.host import left_to_host
from onnxfuse.rewriters.legality import Legality
from onnxfuse.rewriters.outline import Group
from onnxfuse.rewriters.partition import partition
from onnxfuse.rewriters.profit import BULKY, saves_a_launch, saves_time


@dataclass(frozen=True)
class Choices:
    """`skip` holds op types and node names; `samples` holds typical shapes of the model's inputs."""

    device: Device = Device.CPU
    fuse_all: bool = False
    skip: Collection[str] = ()
    samples: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def skips(self, node: ir.Node) -> bool:
        return node.op_type in self.skip or label(node) in self.skip


class Chooser:
    """`folded` is what onnxruntime will fold in the graphs around this one."""

    def __init__(self, graph: ir.Graph, legality: Legality, choices: Choices, folded: set[ir.Value]) -> None:
        self.refusals: dict[ir.Node, str] = {}
        self._graph, self._legality, self._facts, self._choices = graph, legality, legality.facts, choices
        self._arithmetic = ShapeArithmetic(graph, self._is_evaluable)
        self._reserved = {} if choices.fuse_all else left_to_host(graph, self._facts, folded, choices.device)

    def groups(self) -> list[Group]:
        fusible = {}
        for node in self._graph:
            if reason := self._refusal(node):
                self.refusals[node] = reason
            else:
                fusible[node] = self._legality.host_operands(node)
        embedded = {
            value for values in fusible.values() for value in values if small_constant(value) is not None
        }

        def is_input(value: ir.Value) -> bool:
            array = small_constant(value)
            return array is None or not (array.size == 1 or value in embedded)

        parts = partition(self._graph, fusible, self._arithmetic, is_input, self._shared_read, self._is_bulky)
        return [group for nodes in parts for group in self._groups(nodes)]

    def _is_evaluable(self, node: ir.Node) -> bool:
        is_result = self._choices.fuse_all and any(value.is_graph_output() for value in node.outputs)
        return not (is_result or self._choices.skips(node)) and self._legality.computes_on_host(node)

    def _refusal(self, node: ir.Node) -> str | None:
        if self._choices.skips(node):
            return "skipped on request"
        if is_op(node, "Constant"):
            return "a constant"
        if node in self._arithmetic:
            return "it computes a shape"
        try:
            vectorised = self._legality.is_vectorised(node)
        except Unsupported as reason:
            return str(reason)
        if not (vectorised or self._choices.fuse_all or self._choices.device is Device.CUDA):
            return "a kernel would compute it no faster for this type"
        return self._reserved.get(node)

    def _shared_read(self, node: ir.Node, value: ir.Value) -> Hashable:
        """Siblings gain from one pass only if what they share is as large as what they make."""
        result = self._facts[node.outputs[0]]
        is_shared = self._facts[value].expected == result.expected and value not in self._arithmetic
        return result.expected if is_shared else None

    def _is_bulky(self, value: ir.Value) -> bool:
        is_made = value.producer() is not None and value in self._facts and constant(value) is None
        return is_made and self._choices.device is Device.CPU and self._facts[value].bytes > BULKY

    def _groups(self, nodes: Sequence[ir.Node]) -> list[Group]:
        """One group; several if the nodes are too much for one kernel; none if that gains nothing."""
        own = set(nodes) - (set() if self._choices.fuse_all else self._free_views(nodes))
        results = [value for node in nodes if node in own for value in node.outputs]
        outputs = [value for value in results if self._arithmetic.is_needed_beyond(value, own)]
        if not outputs:
            return []
        copied = self._arithmetic.copied_into(nodes)
        sizes = {value for node in nodes for value in operands(node) if value in self._arithmetic}
        sizes |= {value for node in copied if not is_op(node, "Shape", "Size") for value in operands(node)}
        try:
            extract = self._legality.extract([*nodes, *copied], outputs, sizes)
            estimate = self._legality.backend.estimate(extract.body, self._choices.device)
        except Unsupported as reason:
            if len(nodes) > 1:
                return self._groups(nodes[: len(nodes) // 2]) + self._groups(nodes[len(nodes) // 2 :])
            self.refusals[nodes[0]] = str(reason)
            return []
        replaced = [node for node in extract.nodes if node not in self._arithmetic]
        if self._choices.device is Device.CUDA:
            profitable = saves_a_launch(replaced, estimate)
        else:
            profitable = saves_time(replaced, extract.inputs, outputs, estimate, self._facts)
        if profitable or self._choices.fuse_all:
            return [Group(self._graph, extract, outputs)]
        self.refusals.update(dict.fromkeys(nodes, "a group would save nothing here"))
        return []

    def _free_views(self, nodes: Sequence[ir.Node]) -> set[ir.Node]:
        """The views that stay in the graph, since as a group's outputs they would be copies."""
        members = set(nodes)
        viewed: dict[ir.Value, ir.Value] = {}
        families: dict[ir.Value, list[ir.Node]] = {}
        for node in filter(is_view, nodes):
            root = viewed[node.outputs[0]] = viewed.get(operands(node)[0], operands(node)[0])
            families.setdefault(root, []).append(node)
        staying: set[ir.Node] = set()
        for root, views in families.items():
            family = [root, *(view.outputs[0] for view in views)]
            needed = [value for value in family if self._arithmetic.is_needed_beyond(value, members)]
            if root.producer() not in members or len(needed) > 1:
                for node in reversed(views):
                    if node.outputs[0] in needed or staying.intersection(node.outputs[0].consumers()):
                        staying.add(node)
        return staying
