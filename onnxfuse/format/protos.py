"""Walks over the parts of a ModelProto."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

type Scope = onnx.GraphProto | onnx.FunctionProto


def scopes(model: onnx.ModelProto) -> Iterator[Scope]:
    """The main graph, the functions, and every graph inside them."""
    stack: list[Scope] = [*model.functions, model.graph]
    while stack:
        yield (scope := stack.pop())
        for attribute in attributes(scope):
            stack += [attribute.g] if attribute.HasField("g") else attribute.graphs


def graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    return (scope for scope in scopes(model) if isinstance(scope, onnx.GraphProto))


def attributes(scope: Scope) -> Iterator[onnx.AttributeProto]:
    return (attribute for node in scope.node for attribute in node.attribute)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for scope in scopes(model):
        sparse: list[onnx.SparseTensorProto] = []
        if isinstance(scope, onnx.GraphProto):
            yield from scope.initializer
            sparse += scope.sparse_initializer
        for attribute in attributes(scope):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            sparse += (
                [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
            )
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))
