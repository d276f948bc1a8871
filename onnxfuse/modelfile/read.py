"""A model, from wherever a user has it, as a graph of our own to rewrite."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfuse import registry
from onnxfuse.errors import OnnxfuseError, damage_reported, root_cause
from onnxfuse.format.protos import graphs, tensors
from onnxfuse.modelfile import carried
from onnxfuse.modelfile.weights import Weights

# A path, an onnx.ModelProto, an onnx_ir.Model, or an onnx-graphsurgeon Graph.
type ModelLike = str | os.PathLike[str] | onnx.ModelProto | ir.Model | Any

_IMPOSTORS = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint; export it with torch.onnx.export",
    b"\x80\x02": "it is a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export",
    b"\x89HDF": "it is an HDF5 file, such as a Keras model; export it to ONNX first",
}


@dataclass(frozen=True)
class Source:
    """`origin` is the file that was read. `path` is the same, unless that file lacks a registered op."""

    model: ir.Model
    weights: Weights
    origin: Path | None
    path: Path | None
    training: list[onnx.TrainingInfoProto]  # onnx-ir has no place for it

    @property
    def files(self) -> list[Path]:
        return [*([self.origin] if self.origin else []), *self.weights.files.values()]


def read(given: ModelLike) -> Source:
    """The given model is never changed, and its large external tensors stay in their files.

    The copy gains the definitions of the registered ops that it calls.
    """
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    proto = parse(path) if path else _copy(given)
    weights = Weights(path.parent, path.resolve().parent) if path else _weights_of(given)
    with damage_reported():
        return _source(proto, weights, path)


def _source(proto: onnx.ModelProto, weights: Weights, path: Path | None) -> Source:
    if not (proto.ir_version and proto.HasField("graph") and proto.opset_import):
        raise OnnxfuseError("it is not an ONNX model, or is cut short: it lacks a graph or its opsets")
    if proto.ir_version > onnx.IR_VERSION:
        raise OnnxfuseError(f"its IR version {proto.ir_version} needs a newer release of the onnx package")
    for tensor in tensors(proto):
        weights.embed_if_small(tensor)
    _keep_initializers_constant(proto)
    is_whole = not registry.define(proto)
    carried.pack(proto)
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
    except (ir.serde.SerdeError, ValueError) as error:
        cause = root_cause(error)
        raise OnnxfuseError(f"it is not a valid model: {str(cause).splitlines()[0]}") from None
    _validate(model)
    return Source(model, weights, path, path if is_whole else None, list(proto.training_info))


def parse(path: Path) -> onnx.ModelProto:
    """A model's own file, without its external weights."""
    content = path.read_bytes()
    if not content:
        raise OnnxfuseError("the file is empty")
    for start, cause in _IMPOSTORS.items():
        if content.startswith(start):
            raise OnnxfuseError(cause)
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        raise OnnxfuseError("it is not an ONNX model, or is cut short") from None


def _copy(given: Any) -> onnx.ModelProto:
    if isinstance(given, ir.Model):
        return ir.serde.serialize_model(given)
    if type(given).__module__.startswith("onnx_graphsurgeon"):
        import onnx_graphsurgeon

        given = onnx_graphsurgeon.export_onnx(given)
    if not isinstance(given, onnx.ModelProto):
        kinds = "a path, an onnx.ModelProto, an onnx_ir.Model or an onnx-graphsurgeon Graph"
        raise TypeError(f"a model is {kinds}, not {type(given).__name__}")
    copy = onnx.ModelProto()
    copy.CopyFrom(given)
    return copy


def _weights_of(given: Any) -> Weights:
    """Only onnx-ir remembers where a model came from. Other models name files from the current folder."""
    graphs = given.graphs() if isinstance(given, ir.Model) else ()
    held = (value.const_value for graph in graphs for value in graph.initializers.values())
    for tensor in held:
        if isinstance(tensor, ir.ExternalTensor):
            return Weights(Path(tensor.base_dir), Path(tensor.path).resolve().parent)
    return Weights(Path.cwd(), Path.cwd())


def _validate(model: ir.Model) -> None:
    """Only what rewriting relies on: onnx.checker refuses many models that onnxruntime runs."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    used = [value for node in model.graph.all_nodes() for value in node.inputs if value is not None]
    for value in [*used, *model.graph.outputs]:
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise OnnxfuseError(f"it is not a valid model: nothing defines {value.name!r}")
    for held in (held for node in model.graph.all_nodes() for held in node.attributes.values()):
        if held.type == ir.AttributeType.UNDEFINED:
            raise OnnxfuseError(f"it is not a valid model: the attribute {held.name!r} has no type")


def _keep_initializers_constant(model: onnx.ModelProto) -> None:
    """IR version 3 lists every initializer as an input. In any later one, that would make it overridable."""
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in graphs(model):
            constants = {tensor.name for tensor in graph.initializer}
            inputs = [value for value in graph.input if value.name not in constants]
            del graph.input[:]
            graph.input.extend(inputs)
