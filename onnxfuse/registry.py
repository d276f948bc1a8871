"""Users' own ops, each defined by an ONNX function that joins the models that call it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import onnx

from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import schema_of
from onnxfuse.format.groups import DOMAIN_PREFIX, MIN_IR_VERSION
from onnxfuse.format.opsets import adapted
from onnxfuse.format.protos import scopes

# onnxruntime would run its own op of the same name, and not the function.
_RESERVED = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")

_definitions: dict[tuple[str, str], bytes] = {}


def register_op[Function](function: Function) -> Function:
    """Define an op of your own domain, for the rest of this process, and return `function`.

    In a model that calls the op and does not define it, `optimize` and `launch` fuse the function's nodes.
    A later definition of the same op replaces this one. Raises OnnxfuseError if the function is not valid.

    Args:
        function: An onnx.FunctionProto, a function in ONNX's text syntax, or an onnxscript function, which
            brings the onnxscript functions that it calls. Its domain and name are the op's.
    """
    protos = _protos(function)
    for proto in protos:
        _validate(proto)
    _definitions.update({(proto.domain, proto.name): proto.SerializeToString() for proto in protos})
    return function


def state() -> Hashable:
    """Differs whenever the definitions do."""
    return tuple(_definitions.values())


def define(model: onnx.ModelProto) -> bool:
    """Adds the definitions that a model lacks and needs, in its opsets. Returns whether there were any."""
    own = {(function.domain, function.name) for function in model.functions}
    added: dict[tuple[str, str], onnx.FunctionProto] = {}
    calls = list(_nodes(model)) if _definitions else []
    for node in calls:  # which grows by the nodes of each definition
        key = node.domain, node.op_type
        if key in own or key not in _definitions:
            continue
        try:
            if key not in added:
                added[key] = _join(onnx.FunctionProto.FromString(_definitions[key]), model)
                calls += _nodes(onnx.ModelProto(functions=[added[key]]))
            _check_call(node, added[key])
        except OnnxfuseError as error:
            raise OnnxfuseError(f"the registered op {'.'.join(key)!r}: {error}") from None
    if added:
        model.ir_version = max(model.ir_version, MIN_IR_VERSION)
    return bool(added)


def _protos(function: Any) -> list[onnx.FunctionProto]:
    if isinstance(function, onnx.FunctionProto):
        return [function]
    if isinstance(function, str):
        try:
            return [onnx.parser.parse_function(function)]
        except onnx.parser.ParseError as error:
            said = error.args[0].decode() if isinstance(error.args[0], bytes) else str(error)
            raise OnnxfuseError(f"the function's text is not valid: {' '.join(said.split())}") from None
    if hasattr(function, "to_function_proto"):
        called = function.function_ir.get_called_functions().values()
        return [script.to_function_proto() for script in (*called, function)]
    kinds = "an onnx.FunctionProto, a function in ONNX's text syntax, or an onnxscript function"
    raise TypeError(f"an op is defined by {kinds}, not {type(function).__name__}")


def _validate(function: onnx.FunctionProto) -> None:
    if function.domain in _RESERVED or function.domain.startswith(DOMAIN_PREFIX):
        raise OnnxfuseError(f"the function {function.name!r} needs a domain of your own, such as 'com.acme'")
    invalid = f"the function {function.name!r} is not valid"
    if undefined := set(function.output) - {name for node in function.node for name in node.output}:
        raise OnnxfuseError(f"{invalid}: no node computes its result {min(undefined)!r}")
    declared = {"", *function.attribute, *(attribute.name for attribute in function.attribute_proto)}
    nodes = _nodes(onnx.ModelProto(functions=[function]))
    if undeclared := {held.ref_attr_name for node in nodes for held in node.attribute} - declared:
        raise OnnxfuseError(f"{invalid}: it does not declare the attribute {min(undeclared)!r}")
    try:
        onnx.checker.check_function(function)
    except onnx.checker.ValidationError as error:
        raise OnnxfuseError(f"{invalid}: {' '.join(str(error).partition('==>')[0].split())}") from None


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for scope in scopes(model) for node in scope.node)


def _join(function: onnx.FunctionProto, model: onnx.ModelProto) -> onnx.FunctionProto:
    opsets = {
        "" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import
    }
    function = adapted(function, opsets)
    imports = {function.domain: 1} | {opset.domain: opset.version for opset in function.opset_import}
    model.opset_import.extend(onnx.helper.make_opsetid(*i) for i in imports.items() if i[0] not in opsets)
    model.functions.append(function)
    return function


def _check_call(call: onnx.NodeProto, function: onnx.FunctionProto) -> None:
    where = f"the node {call.name or next(iter(call.output), '')!r}"
    for kind, given, most in (
        ("inputs", call.input, function.input),
        ("outputs", call.output, function.output),
    ):
        if len(given) > len(most):
            raise OnnxfuseError(f"{where} has {len(given)} {kind}, and the function has {len(most)}")
    passed = {attribute.name: attribute.type for attribute in (*function.attribute_proto, *call.attribute)}
    if unknown := set(passed) - {*function.attribute, *(held.name for held in function.attribute_proto)}:
        raise OnnxfuseError(
            f"{where} has the attribute {min(unknown)!r}, which the function does not declare"
        )
    opsets = {opset.domain: opset.version for opset in function.opset_import}
    for node in _nodes(onnx.ModelProto(functions=[function])):
        schema = schema_of(node.domain, node.op_type, opsets[node.domain])
        for held in (held for held in node.attribute if held.ref_attr_name):
            name = held.ref_attr_name
            is_needed = node.op_type == "Constant" or (schema and schema.attributes[held.name].required)
            if passed.get(name, None if is_needed else held.type) != held.type:
                kind = onnx.AttributeProto.AttributeType.Name(held.type).lower()
                raise OnnxfuseError(f"{where} needs the attribute {name!r}, of type {kind}")
