"""A fused model's groups, written out again so that each value in them has a shape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.format import groups
from onnxfuse.format.body import Body


@dataclass(frozen=True)
class Expanded:
    """`nodes` has one for each of the body's steps, and `values` one for each number that it uses."""

    body: Body
    nodes: list[ir.Node]
    values: list[ir.Value]


def expand(model: ir.Model, bodies: Mapping[str, Body]) -> dict[str, Expanded]:
    """Rewrites the model in place. Returns what each group became, by its name."""
    calls = [node for node in model.graph.all_nodes() if groups.is_group(node)]
    return {call.name or "": _expand(call, bodies[call.op_type], model.opset_imports) for call in calls}


def _expand(call: ir.Node, body: Body, opsets: Mapping[str, int]) -> Expanded:
    definition = groups.function(body, call.domain, opsets)
    nodes, outputs = list(definition), list(definition.outputs)
    inputs = [value for value in call.inputs if value is not None]
    made = [value for node in nodes for value in node.outputs if value.name]
    ir.convenience.replace_all_uses_with(definition.inputs, inputs)
    definition.outputs.clear()
    definition.remove(nodes)
    for value in made:
        value.name = f"{call.name}/{value.name}"
    for new, old in zip(outputs, call.outputs, strict=True):
        new.name = old.name
    assert call.graph is not None
    call.graph.insert_before(call, nodes)
    ir.convenience.replace_all_uses_with(call.outputs, outputs, replace_graph_outputs=True)
    call.graph.remove(call, safe=True)
    return Expanded(body, nodes[len(body.constants) :], inputs + made)
