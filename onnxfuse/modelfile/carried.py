"""What onnx-ir drops or refuses, carried past it as bytes in the parts that it keeps."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx import AttributeProto, helper

from onnxfuse.format.protos import Scope, attributes, scopes

_KEY = "onnxfuse.carried"
_ODD_ATTRIBUTES = (
    *(AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS),
    *(AttributeProto.TYPE_PROTO, AttributeProto.TYPE_PROTOS),
)


def pack(model: onnx.ModelProto) -> None:
    for scope in scopes(model):
        for attribute in attributes(scope):
            if attribute.type in _ODD_ATTRIBUTES:
                attribute.CopyFrom(helper.make_attribute(f"{_KEY}.{attribute.name}", _text(attribute)))
        for value in _declared(scope):
            if _is_odd(value.type):
                value.metadata_props.add(key=_KEY, value=_text(value.type))
                value.ClearField("type")
        if isinstance(scope, onnx.GraphProto):
            for tensor in scope.sparse_initializer:
                # One that is also an input keeps that definition.
                outputs = {tensor.values.name} - {value.name for value in scope.input}
                scope.node.insert(
                    0, helper.make_node(_KEY, [], list(outputs), domain=_KEY, content=_text(tensor))
                )
            del scope.sparse_initializer[:]


def unpack(model: onnx.ModelProto) -> None:
    for scope in scopes(model):
        for attribute in attributes(scope):
            if attribute.name.startswith(_KEY):
                attribute.ParseFromString(bytes.fromhex(attribute.s.decode()))
        for value in _declared(scope):
            if _KEY in (keys := [entry.key for entry in value.metadata_props]):
                value.type.ParseFromString(bytes.fromhex(value.metadata_props.pop(keys.index(_KEY)).value))
        if isinstance(scope, onnx.GraphProto):
            for place in reversed([k for k, node in enumerate(scope.node) if node.domain == _KEY]):
                content = scope.node.pop(place).attribute[0].s.decode()
                scope.sparse_initializer.add().ParseFromString(bytes.fromhex(content))


def _text(part: onnx.AttributeProto | onnx.TypeProto | onnx.SparseTensorProto) -> str:
    return part.SerializeToString().hex()


def _declared(scope: Scope) -> Iterator[onnx.ValueInfoProto]:
    yield from scope.value_info
    if isinstance(scope, onnx.GraphProto):
        yield from (*scope.input, *scope.output)


def _is_odd(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _is_odd(getattr(kind, which).elem_type)
    return which not in (None, "tensor_type")
