"""Which nodes can be in a group at all. Whether they should be is another question."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from onnxfuse.errors import Unsupported
from onnxfuse.format.body import Body, Extract, Input, Scalar, extract
from onnxfuse.rewriters.facts import Facts
from onnxfuse.rewriters.graphs import constant, operands


class Backend(Protocol):
    """What the rewriters need to know about kernels."""

    def knows(self, domain: str, op_type: str) -> bool: ...

    def is_vectorised(self, body: Body) -> bool:
        """False if any of its kernel goes lane by lane. Raises Unsupported if it can have no kernel."""
        ...


@dataclass(frozen=True)
class Legality:
    facts: Facts
    opsets: Mapping[str, int]
    backend: Backend

    def is_vectorised(self, node: ir.Node) -> bool:
        """Raises Unsupported, with the reason, if the node cannot be in a kernel."""
        if not self.backend.knows(node.domain, node.op_type) or node.domain not in self.opsets:
            raise Unsupported("not an elementwise op that onnxfuse knows")
        results = [value for value in node.outputs if value.name]
        if not results or results != list(node.outputs[: len(results)]):
            raise Unsupported("its first output is left out")
        for value in [*operands(node), *results]:
            if value not in self.facts:
                raise Unsupported(f"the type or rank of {value.name!r} is unknown")
        return self.backend.is_vectorised(self.extract([node], results).body)

    def extract(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Extract:
        return extract(nodes, outputs, self.opsets, self.describe)

    def describe(self, value: ir.Value) -> Input | Scalar:
        tensor, fact = constant(value), self.facts[value]
        # A body's scalars are Constant nodes, which need the default domain, and opset 9 for all but floats.
        embeddable = self.opsets.get("", 0) >= (1 if fact.dtype.is_floating_point() else 9)
        if tensor is not None and tensor.size == 1 and fact.dtype != ir.DataType.STRING and embeddable:
            return Scalar.of(tensor)
        return Input(fact.dtype, tuple(size == 1 for size in fact.expected))
