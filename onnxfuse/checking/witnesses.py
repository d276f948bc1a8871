"""A copy of a fused model whose outputs also show what went into each group, and what came out."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from onnxfuse.format import groups


class Witness(NamedTuple):
    """`names` are the copy's outputs for a group's inputs and outputs.

    The output `ran` is empty if the subgraph that holds the group did not run.
    """

    node: onnx.NodeProto
    names: list[str]
    ran: str | None = None


def exposed(model: Path, skeleton: onnx.ModelProto) -> tuple[Path, list[Witness]]:
    """A group in a Loop shows its last turn, and one in a Scan its first."""
    copy = model.with_name(f"exposed-{model.name}"[:200])
    found = [Witness(n, [*n.input, *n.output]) for n in skeleton.graph.node if groups.is_group(n)]
    if len(found) == len(groups.calls(skeleton)):
        shutil.copyfile(model, copy)
    else:
        whole = onnx.load(model, "protobuf", load_external_data=False)
        found += _Lifter(skeleton).lifted(whole.graph)
        copy.write_bytes(whole.SerializeToString())
    names = dict.fromkeys(name for witness in found for name in [*witness.names, witness.ran] if name)
    for value in skeleton.graph.output:
        names.pop(value.name, None)
    # Protobuf merges messages that follow one another.
    graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in names])
    with copy.open("ab") as file:
        file.write(onnx.ModelProto(graph=graph).SerializeToString())
    return copy, found


class _Lifter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._bodies = {body.name: body for body in groups.stored(model)[1]}
        self._names = (f"onnxfuse witness {number}" for number in itertools.count())
        self._types: dict[str, int] = {}

    def lifted(self, graph: onnx.GraphProto) -> Iterator[Witness]:
        """The groups in a graph's subgraphs, as new values of that graph."""
        for node in [
            node for node in graph.node if node.op_type in ("If", "Loop", "Scan") and not node.domain
        ]:
            for inner in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
                for witness in [*self._own(inner), *self.lifted(inner)]:
                    ran, *names = (
                        self._lift(n, inner, node, graph) for n in [witness.ran or "", *witness.names]
                    )
                    yield Witness(witness.node, names, ran)

    def _own(self, graph: onnx.GraphProto) -> Iterator[Witness]:
        declared = {v.name: v.type.tensor_type.elem_type for v in [*graph.value_info, *graph.output]}
        for node in [node for node in graph.node if groups.is_group(node)]:
            types = [
                *(kind.dtype for kind in self._bodies[node.op_type].inputs),
                *map(declared.get, node.output),
            ]
            names = [self._new(graph, "Identity", [name]) for name in [*node.input, *node.output]]
            self._types.update((name, int(dtype or 0)) for name, dtype in zip(names, types, strict=True))
            yield Witness(node, names, self._constant(graph, TensorProto.FLOAT, [1]))

    def _lift(self, name: str, inner: onnx.GraphProto, node: onnx.NodeProto, outer: onnx.GraphProto) -> str:
        dtype, lifted, place = self._types[name], next(self._names), len(node.output)
        if node.op_type == "Loop":
            place = len(inner.input) - 2
            node.input.extend([""] * (len(inner.input) - len(node.input)))
            node.input.append(self._initializer(outer, dtype, [0]))
            inner.input.append(helper.make_tensor_value_info(next(self._names), dtype, None))
        node.output.insert(place, lifted)
        inner.output.insert(
            place + (node.op_type == "Loop"), helper.make_tensor_value_info(name, dtype, None)
        )
        for attribute in node.attribute:
            if attribute.HasField("g") and len(attribute.g.output) < len(inner.output):
                attribute.g.output.add(name=self._constant(attribute.g, dtype, [0]))
            if attribute.name.startswith("scan_output_"):
                attribute.ints.append(0)
        if node.op_type == "Scan":
            lifted = self._new(outer, "Gather", [lifted, self._initializer(outer, TensorProto.INT64, [])])
        self._types[lifted] = dtype
        return lifted

    def _new(self, graph: onnx.GraphProto, op_type: str, inputs: list[str]) -> str:
        return str(graph.node.add(op_type=op_type, input=inputs, output=[next(self._names)]).output[0])

    def _initializer(self, graph: onnx.GraphProto, dtype: int, shape: list[int]) -> str:
        graph.initializer.append(helper.make_tensor(next(self._names), dtype, shape, [0] * all(shape)))
        return str(graph.initializer[-1].name)

    def _constant(self, graph: onnx.GraphProto, dtype: int, shape: list[int]) -> str:
        self._types[name := self._new(graph, "Identity", [self._initializer(graph, dtype, shape)])] = dtype
        return name
