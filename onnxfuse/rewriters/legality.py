"""Which nodes can be in a group at all. Whether they should be is another question."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from onnxfuse.devices import Device
from onnxfuse.errors import Unsupported
from onnxfuse.estimates import Estimate
from onnxfuse.format.body import MAX_ITEMS, Body, Constant, Extract, Input, extract
from onnxfuse.rewriters.facts import Facts
from onnxfuse.rewriters.graphs import constant, is_op, operands


class Backend(Protocol):
    """What the rewriters need to know about kernels.

    All but `knows` raise Unsupported if there can be none.
    """

    def knows(self, domain: str, op_type: str) -> bool: ...

    def reads_on_host(self, domain: str, op_type: str, version: int, position: int) -> bool:
        """Whether an op's operand, such as a shape, is needed before any element is computed."""
        ...

    def is_vectorised(self, body: Body) -> bool:
        """False if any of its kernel goes lane by lane."""
        ...

    def is_arithmetic_on_sizes(self, body: Body) -> bool:
        """Whether the host alone computes its outputs."""
        ...

    def estimate(self, body: Body, device: Device) -> Estimate: ...


def host_operands(node: ir.Node, opsets: Mapping[str, int], backend: Backend) -> list[ir.Value]:
    version = opsets[node.domain]
    numbered = enumerate(node.inputs)
    return [
        v
        for k, v in numbered
        if v is not None and backend.reads_on_host(node.domain, node.op_type, version, k)
    ]


def read_on_host(nodes: Sequence[ir.Node], opsets: Mapping[str, int], backend: Backend) -> set[ir.Value]:
    """If these nodes are to be one kernel: the operands that set shapes, and all that those come from."""
    found: set[ir.Value] = set()
    for node in reversed(nodes):
        found.update(host_operands(node, opsets, backend))
        if found.intersection(node.outputs) and not is_op(node, "Shape", "Size"):
            found.update(operands(node))
    return found


@dataclass(frozen=True)
class Legality:
    facts: Facts
    opsets: Mapping[str, int]
    backend: Backend

    def is_vectorised(self, node: ir.Node) -> bool:
        """Raises Unsupported, with the reason, if the node cannot be in a kernel."""
        return self.backend.is_vectorised(self._alone(node, ()))

    def computes_on_host(self, node: ir.Node) -> bool:
        """Whether a prologue can evaluate the node, given its operands or, for Shape, their sizes."""
        try:
            given = () if is_op(node, "Shape", "Size") else operands(node)
            return self.backend.is_arithmetic_on_sizes(self._alone(node, given))
        except Unsupported:
            return False

    def host_operands(self, node: ir.Node) -> list[ir.Value]:
        return host_operands(node, self.opsets, self.backend)

    def extract(
        self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], on_host: Collection[ir.Value]
    ) -> Extract:
        """The host reads the values in `on_host`, besides those that the nodes need it to."""
        needed = {value for node in nodes for value in self.host_operands(node)}
        return extract(nodes, outputs, self.opsets, lambda v: self.describe(v, v in needed or v in on_host))

    def describe(self, value: ir.Value, on_host: bool = False) -> Input | Constant:
        tensor, fact = constant(value), self.facts[value]
        # A body's constants are Constant nodes: they need the default domain, and opset 9 unless floats.
        embeddable = self.opsets.get("", 0) >= (1 if fact.dtype.is_floating_point() else 9)
        is_small = tensor is not None and (tensor.size == 1 or (on_host and tensor.size <= MAX_ITEMS))
        if tensor is not None and is_small and fact.dtype != ir.DataType.STRING and embeddable:
            return Constant.of(tensor)
        if not on_host:
            return Input(fact.dtype, tuple(size == 1 for size in fact.expected), None, fact.typical)
        if not fact.is_static or fact.elements > MAX_ITEMS:
            raise Unsupported(f"{value.name!r} sets its shape, and is not a short list of known length")
        return Input.on_host(fact.dtype, fact.typical, fact.items)

    def _alone(self, node: ir.Node, on_host: Collection[ir.Value]) -> Body:
        if not self.backend.knows(node.domain, node.op_type) or node.domain not in self.opsets:
            raise Unsupported("not an op that onnxfuse knows")
        results = [value for value in node.outputs if value.name]
        if not results or results[0] is not node.outputs[0]:
            raise Unsupported("its first output is left out")
        for value in [*operands(node), *results]:
            if value not in self.facts:
                raise Unsupported(f"the type or rank of {value.name!r} is unknown")
        return self.extract([node], results, on_host).body
