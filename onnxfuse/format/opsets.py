"""A function, respelt for another model's opsets."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import onnx
import onnx_ir as ir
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
    if tensor := _constant(node):
        return [helper.make_node("Constant", [], node.output, value=tensor)]
    refusal = OnnxfuseError(
        f"its {node.op_type} cannot be converted from opset {old} to the model's; "
        f"write it for opset {opset.version}"
    )
    # Before opset 13 these take all axes from `axis` on, which the converter forgets on its way down.
    is_misread = node.op_type in ("Softmax", "LogSoftmax") and opset.version < old
    if after is None or _has_references(node) or (is_misread and any(a.i != -1 for a in node.attribute)):
        raise refusal
    # The converter needs the values of operands that become attributes.
    known = {t.name: t for t in filter(None, map(_constant, scope.node)) if t.name in node.input}
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, None) for name in names if name]
        for names in (sorted(set(node.input) - set(known)), node.output)
    )
    graph = helper.make_graph([node], "node", inputs, outputs, list(known.values()))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, old)])
    try:
        graph = version_converter.convert_version(model, opset.version).graph
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
        raise refusal from None
    nodes = [
        helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer if t.name not in known
    ]
    nodes += graph.node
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


def _constant(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """A Constant's tensor, under the name of its result, unless a caller supplies it."""
    if (node.domain, node.op_type) != ("", "Constant") or _has_references(node):
        return None
    held = ir.convenience.get_const_tensor(ir.serde.deserialize_node(node).outputs[0])
    assert held is not None
    tensor = ir.serde.serialize_tensor(held)
    tensor.name = node.output[0]
    return tensor


def _has_references(node: onnx.NodeProto) -> bool:
    return any(attribute.ref_attr_name for attribute in node.attribute)
