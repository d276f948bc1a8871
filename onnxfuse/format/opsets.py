"""A function, respelt for another model's opsets."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import onnx
from onnx import helper, version_converter

from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import schema_of
from onnxfuse.format.protos import Scope, scopes


def adapted(function: onnx.FunctionProto, opsets: Mapping[str, int]) -> onnx.FunctionProto:
    """A copy that means the same under `opsets`. A domain that they lack keeps its version."""
    model = onnx.ModelProto(functions=[function])
    for opset in model.functions[0].opset_import:
        old, opset.version = opset.version, opsets.get(opset.domain, opset.version)
        # Inner graphs go first, since the nodes that hold them are copied.
        for scope in reversed(list(scopes(model))) if old != opset.version else ():
            nodes = [
                new
                for node in scope.node
                for new in (_converted(node, scope, old, opset) if node.domain == opset.domain else [node])
            ]
            del scope.node[:]
            scope.node.extend(nodes)
    return model.functions[0]


def _converted(
    node: onnx.NodeProto, scope: Scope, old: int, opset: onnx.OperatorSetIdProto
) -> list[onnx.NodeProto]:
    before, after = (schema_of(node.domain, node.op_type, version) for version in (old, opset.version))
    # Most new versions of an op only add types, and ONNX's converter often cannot undo even that.
    if _interface(before) == _interface(after):
        return [node]
    refusal = OnnxfuseError(
        f"its {node.op_type} cannot be converted from opset {old} to the model's; "
        f"write it for opset {opset.version}"
    )
    if after is None or _has_references(node):
        raise refusal
    # The converter needs the values of operands that become attributes.
    constants = [
        other
        for other in scope.node
        if other.op_type == "Constant" and other.output[0] in node.input and not _has_references(other)
    ]
    known = {constant.output[0] for constant in constants}
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, None) for name in names if name]
        for names in (sorted(set(node.input) - known), node.output)
    )
    graph = helper.make_graph([*constants, node], "node", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, old)])
    try:
        graph = version_converter.convert_version(model, opset.version).graph
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
        raise refusal from None
    nodes = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    nodes += [new for new in graph.node if new.output[0] not in known]
    # The converter's own names are the same for each node.
    added = {name for new in nodes for name in new.output} - {"", *node.output}
    for names in (names for new in nodes for names in (new.input, new.output)):
        names[:] = [f"{node.output[0]}_{name}" if name in added else name for name in names]
    return nodes


def _interface(schema: onnx.defs.OpSchema | None) -> Hashable:
    """None for an op that ONNX does not define."""
    if schema is None:
        return None
    defaults = {(name, held.default_value.SerializeToString()) for name, held in schema.attributes.items()}
    return tuple(operand.option for operand in schema.inputs), len(schema.outputs), frozenset(defaults)


def _has_references(node: onnx.NodeProto) -> bool:
    return any(attribute.ref_attr_name for attribute in node.attribute)
