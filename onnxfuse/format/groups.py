"""Bodies to and from a fused model, where each group is a node and a model-local function of one name."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import PREFIX, Body, Constant, Extract, Input, as_attributes, extract
from onnxfuse.format.protos import scopes

DOMAIN_PREFIX = "ai.onnxfuse."
VERSION = 1
MIN_IR_VERSION = 8  # the first with functions

# Equal groups share a function, so what differs between them is on the calling node. It also holds the
# input types, which a function cannot hold before IR version 10 and other tools would drop.
SIGNATURE = "signature"
EXAMPLE = "example"
NODE_NAMES = "nodes"


def is_group(node: ir.Node | onnx.NodeProto) -> bool:
    return node.domain.startswith(DOMAIN_PREFIX) and node.op_type.startswith(PREFIX)


def label(node: ir.Node) -> str:
    """What messages call a node: its name, or else its first result's."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def call(group: Extract, outputs: int, domain: str, name: str) -> ir.Node:
    """The node that stands for a group. Its node names are quoted, one to a line, for run-time errors."""
    attributes = [
        ir.AttrString(SIGNATURE, " ".join(map(str, group.body.inputs))),
        ir.AttrString(
            EXAMPLE, json.dumps([kind.typical for kind in group.body.inputs], separators=(",", ":"))
        ),
        ir.AttrString(NODE_NAMES, "\n".join(json.dumps(label(node)) for node in group.nodes)),
    ]
    return ir.Node(domain, group.body.name, group.inputs, attributes, num_outputs=outputs, name=name)


def node_names(node: onnx.NodeProto) -> list[str]:
    """The labels of the original nodes of a group, in the order of its steps."""
    return [json.loads(line) for line in onnx.helper.get_node_attr_value(node, NODE_NAMES).splitlines()]


def function(body: Body, domain: str, opsets: Mapping[str, int]) -> ir.Function:
    """The body as plain ONNX nodes, which onnxruntime inlines when it has no kernel."""
    values = [ir.Value(name=f"x{number}") for number in range(len(body.inputs))]
    nodes: list[ir.Node] = []

    def add(node: ir.Node, results: Sequence[int | None]) -> None:
        for value, number in zip(node.outputs, results, strict=True):
            value.name = "" if number is None else f"v{number}"
        values.extend(value for value in node.outputs if value.name)
        node.name = f"n{len(nodes)}"
        nodes.append(node)

    for constant in body.constants:
        add(ir.node("Constant", [], {"value": constant.tensor()}), [len(values)])
    for step in body.steps:
        operands = [None if number is None else values[number] for number in step.operands]
        node = ir.Node(
            step.domain, step.op_type, operands, as_attributes(step), num_outputs=len(step.results)
        )
        add(node, step.results)

    graph = ir.Graph(
        values[: len(body.inputs)],
        [values[number] for number in body.outputs],
        nodes=nodes,
        opset_imports={node.domain: opsets[node.domain] for node in nodes},
    )
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in (SIGNATURE, EXAMPLE, NODE_NAMES)]
    return ir.Function(domain, body.name, graph=graph, attributes=declared)


def calls(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Every group in a model, those inside If, Loop and Scan too."""
    return [node for scope in scopes(model) for node in scope.node if is_group(node)]


def stored(model: onnx.ModelProto) -> tuple[str, list[Body]]:
    """A fused model's domain and its distinct bodies, each verified against the hash in its name."""
    nodes = {(node.domain, node.op_type): node for node in calls(model)}
    domains = {domain for domain, _ in nodes}
    if len(domains) > 1:
        raise OnnxfuseError("it joins several fused models; join the originals, then optimize the result")
    domain = domains.pop() if domains else ""
    for opset in model.opset_import:
        if domain and opset.domain == domain and opset.version > VERSION:
            raise OnnxfuseError(f"it has format version {opset.version}, which needs a newer onnxfuse")
    definitions = {(definition.domain, definition.name): definition for definition in model.functions}
    return domain, [_body(nodes[key], definitions.get(key)) for key in sorted(nodes)]


def _body(node: onnx.NodeProto, definition: onnx.FunctionProto | None) -> Body:
    advice = "fuse last, after version and float16 converters, starting from the original model"
    if definition is None:
        raise OnnxfuseError(f"another tool dropped the body of {node.op_type!r}: {advice}")
    try:
        signature = onnx.helper.get_node_attr_value(node, SIGNATURE).decode().split()
        example = json.loads(onnx.helper.get_node_attr_value(node, EXAMPLE))
        body = _read(ir.serde.deserialize_function(definition), list(map(Input.parse, signature, example)))
    except (KeyError, ValueError, TypeError, AttributeError, ir.serde.SerdeError, OnnxfuseError):
        body = None
    if body is None or body.name != node.op_type:
        raise OnnxfuseError(f"another tool changed the body of {node.op_type!r}: {advice}")
    return body


def _read(definition: ir.Function, inputs: Sequence[Input]) -> Body | None:
    kinds: dict[ir.Value, Input | Constant] = dict(zip(definition.inputs, inputs, strict=True))
    steps = []
    for node in definition:
        if node.op_identifier() == ("", "Constant", ""):
            kinds[node.outputs[0]] = Constant.of(node.attributes["value"].as_tensor())
        else:
            steps.append(node)
    group = extract(steps, definition.outputs, definition.opset_imports, kinds.__getitem__)
    return group.body if group.inputs == list(definition.inputs) else None
