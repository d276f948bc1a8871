"""The rewriters in order: from a plain model to one with groups."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse.devices import Device
from onnxfuse.errors import Unsupported
from onnxfuse.format.body import Input
from onnxfuse.format.groups import label
from onnxfuse.rewriters.graphs import is_op
from onnxfuse.rewriters.host import left_to_host
from onnxfuse.rewriters.legality import Backend, Legality
from onnxfuse.rewriters.outline import Group, outline
from onnxfuse.rewriters.partition import partition
from onnxfuse.rewriters.profit import saves_a_launch, saves_time
from onnxfuse.rewriters.shapes import infer
from onnxfuse.rewriters.tidy import tidy


@dataclass(frozen=True)
class Choices:
    """`skip` holds op types and node names; `samples` holds typical shapes of the model's inputs."""

    device: Device = Device.CPU
    fuse_all: bool = False
    skip: Collection[str] = ()
    samples: Mapping[str, Sequence[int]] = field(default_factory=dict)


def fuse(model: ir.Model, domain: str, backend: Backend, choices: Choices) -> dict[ir.Node, str]:
    """Rewrites the model in place. Returns the nodes that stay out of groups, each with the reason."""
    _keep_initializers_constant(model)
    tidy(model)
    legality = Legality(infer(model, choices.samples), model.opset_imports, backend)
    chooser = _Chooser(legality, choices)
    groups = [group for graph in model.graphs() for group in chooser.groups(graph)]
    outline(model, groups, legality.facts, domain)
    return chooser.refusals


def _keep_initializers_constant(model: ir.Model) -> None:
    """IR version 3 lists every initializer as an input. In any later one, that would make it overridable."""
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]


class _Chooser:
    def __init__(self, legality: Legality, choices: Choices) -> None:
        self.refusals: dict[ir.Node, str] = {}
        self._legality, self._facts, self._choices = legality, legality.facts, choices
        self._folded: set[ir.Value] = set()

    def groups(self, graph: ir.Graph) -> list[Group]:
        device = self._choices.device
        reserved = {} if self._choices.fuse_all else left_to_host(graph, self._facts, self._folded, device)
        fusible = set()
        for node in graph:
            if reason := self._refusal(node, reserved):
                self.refusals[node] = reason
            else:
                fusible.add(node)
        parts = partition(graph, fusible, self._is_input, self._shared_read)
        return [group for nodes in parts if (group := self._group(graph, nodes))]

    def _refusal(self, node: ir.Node, reserved: Mapping[ir.Node, str]) -> str | None:
        if node.op_type in self._choices.skip or label(node) in self._choices.skip:
            return "skipped on request"
        if is_op(node, "Constant"):
            return "a constant"
        try:
            vectorised = self._legality.is_vectorised(node)
        except Unsupported as reason:
            return str(reason)
        if not (vectorised or self._choices.fuse_all or self._choices.device is Device.CUDA):
            return "a kernel would compute it no faster for this type"
        return reserved.get(node)

    def _is_input(self, value: ir.Value) -> bool:
        return isinstance(self._legality.describe(value), Input)

    def _shared_read(self, node: ir.Node, value: ir.Value) -> Hashable:
        """Siblings gain from one pass only if what they share is as large as what they make."""
        result = self._facts[node.outputs[0]]
        return result.expected if self._facts[value].expected == result.expected else None

    def _is_profitable(
        self, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
    ) -> bool:
        if self._choices.device is Device.CUDA:
            return saves_a_launch(nodes)
        return saves_time(nodes, inputs, outputs, self._facts)

    def _group(self, graph: ir.Graph, nodes: Sequence[ir.Node]) -> Group | None:
        members = set(nodes)
        results = [value for node in nodes for value in node.outputs]
        outputs = [v for v in results if v.is_graph_output() or not members.issuperset(v.consumers())]
        extract = self._legality.extract(nodes, outputs)
        try:
            self._legality.backend.is_vectorised(extract.body)
            if not (self._choices.fuse_all or self._is_profitable(nodes, extract.inputs, outputs)):
                raise Unsupported("a group would save nothing here")
        except Unsupported as reason:
            self.refusals.update(dict.fromkeys(nodes, str(reason)))
            return None
        return Group(graph, extract, outputs)
