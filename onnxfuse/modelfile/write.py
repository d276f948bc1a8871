"""A rewritten model to its files, one tensor at a time."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from onnx.external_data_helper import uses_external_data

from onnxfuse.files import weights_path
from onnxfuse.format.protos import tensors
from onnxfuse.modelfile import carried
from onnxfuse.modelfile.read import Source
from onnxfuse.modelfile.weights import SMALL

# Protobuf cannot read a message of 2 GiB. The rest of that is left for the nodes.
_MOST_INLINE = 2_000_000_000
_GRAPH_NUMBER, _GRAPH_FIELD = 7, b"\x3a"  # a field of ModelProto, and its key, which a length follows
_INITIALIZER_FIELD = b"\x2a"  # the same of GraphProto


def needs_weights_file(source: Source) -> bool:
    external = any(isinstance(tensor, ir.ExternalTensor) for tensor in _initializers(source))
    return external or _too_large(source) or any(map(uses_external_data, tensors(skeleton_of(source))))


def weight_bytes(source: Source) -> int:
    return sum(tensor.nbytes for tensor in _initializers(source) if tensor.dtype != ir.DataType.STRING)


def digest(source: Source, salt: str) -> str:
    """Tells a model from every other, even from a fine-tune of itself."""
    state = hashlib.sha256(salt.encode())

    def add(part: onnx.ModelProto | onnx.TensorProto, held: Iterable[onnx.TensorProto]) -> None:
        for tensor in filter(uses_external_data, held):
            for chunk in source.weights.chunks(tensor):
                state.update(chunk)
            tensor.ClearField("external_data")
        state.update(part.SerializeToString(deterministic=True))

    skeleton = skeleton_of(source)
    add(skeleton, tensors(skeleton))
    for tensor in _protos(source, may_change=False):
        add(tensor, [tensor])
    return state.hexdigest()[:16]


def write(source: Source, path: Path, has_weights: bool) -> Path:
    """Returns `path`. With `has_weights`, it also writes the weights file beside it."""
    spill, weights = _too_large(source), weights_path(path)
    with ExitStack() as stack:
        file = stack.enter_context(path.open("wb"))
        data = stack.enter_context(weights.open("wb")) if has_weights else None

        def place(tensor: onnx.TensorProto) -> None:
            if data and (uses_external_data(tensor) or (spill and len(tensor.raw_data) > SMALL)):
                source.weights.move(tensor, data, weights.name)

        skeleton = skeleton_of(source)
        for tensor in tensors(skeleton):
            place(tensor)
        graph = skeleton.graph.SerializeToString(deterministic=True)
        # Fields go in the order of their numbers, since OpenVINO tells the format by the first few.
        early = {field.name: held for field, held in skeleton.ListFields() if field.number < _GRAPH_NUMBER}
        for name in (*early, "graph"):
            skeleton.ClearField(name)
        file.write(onnx.ModelProto(**early).SerializeToString() + _GRAPH_FIELD + _length(0))
        start = file.tell()
        # A graph's encoding is that of its parts, end to end. Encoding it whole would copy all weights twice.
        file.write(graph)
        for tensor in _protos(source, may_change=spill):
            place(tensor)
            content = tensor.SerializeToString(deterministic=True)
            file.writelines([_INITIALIZER_FIELD, _length(len(content)), content])
        _fill_in_length(file, start)
        file.write(skeleton.SerializeToString(deterministic=True))
    return path


def _fill_in_length(file: BinaryIO, start: int) -> None:
    length = _length(file.tell() - start)
    file.seek(start - len(length))
    file.write(length)
    file.seek(0, os.SEEK_END)


def _length(count: int) -> bytes:
    """A varint that always takes five bytes."""
    return bytes(count >> shift & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))


def _initializers(source: Source) -> list[ir.TensorProtocol]:
    return [v.const_value for v in source.model.graph.initializers.values() if v.const_value is not None]


def _too_large(source: Source) -> bool:
    return sum(t.nbytes for t in _initializers(source) if _is_plain(t)) > _MOST_INLINE


def _is_plain(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and not isinstance(tensor, ir.ExternalTensor)


def _protos(source: Source, may_change: bool) -> Iterator[onnx.TensorProto]:
    """The main graph's initializers. One that holds its bytes is copied only if it `may_change`."""
    for name, value in source.model.graph.initializers.items():
        tensor = value.const_value
        if isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.raw.name == name and not may_change:
            yield tensor.raw
        elif tensor is not None:
            copy = ir.serde.serialize_tensor(tensor)
            copy.name = name
            yield copy


def skeleton_of(source: Source) -> onnx.ModelProto:
    """The model without the main graph's initializers."""
    initializers = source.model.graph.initializers
    held = dict(initializers)
    initializers.clear()
    try:
        proto = ir.serde.serialize_model(source.model)
    finally:
        initializers.update(held)
    carried.unpack(proto)
    proto.training_info.extend(source.training)
    return proto
