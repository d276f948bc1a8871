"""A small model as one kernel, run straight on arrays."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse import registry
from onnxfuse.customops import gpu, nvrtc, toolchain
from onnxfuse.customops.build import build
from onnxfuse.customops.library import KernelError, Library
from onnxfuse.errors import OnnxfuseError, Unsupported, about
from onnxfuse.format.body import MAX_ITEMS, Array, Body, Constant, Extract, Input, extract
from onnxfuse.format.groups import label
from onnxfuse.kernels import backend
from onnxfuse.kernels.schedule import Kernel, schedule
from onnxfuse.modelfile.read import ModelLike, Source, read
from onnxfuse.rewriters.graphs import constant, is_op
from onnxfuse.rewriters.inlining import inline
from onnxfuse.rewriters.legality import read_on_host


def launch(model: ModelLike, inputs: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
    """Run a whole model as one kernel, without onnxruntime, and return its outputs in order.

    `inputs` holds NumPy or CuPy arrays, by name or in the model's order. If any is on a GPU, the kernel runs
    there, on CuPy's current stream, and the outputs are CuPy arrays. The first call for a model compiles it.
    Raises OnnxfuseError if the model has a node that cannot be in a kernel.
    """
    with about(model):
        return _launcher(model)(inputs)


def _launcher(model: ModelLike) -> _Launcher:
    if isinstance(model, onnx.ModelProto):
        return _of_bytes(model.SerializeToString(), registry.state())
    if isinstance(model, str | os.PathLike):
        return _of_file(os.fspath(model), Path(model).read_bytes(), registry.state())
    return _Launcher(read(model))


@lru_cache(maxsize=64)
def _of_bytes(content: bytes, ops: Hashable) -> _Launcher:
    return _Launcher(read(onnx.ModelProto.FromString(content)))


@lru_cache(maxsize=64)
def _of_file(path: str, content: bytes, ops: Hashable) -> _Launcher:
    """`content` and `ops` are here to tell a file, and the registered ops, from their earlier versions."""
    return _Launcher(read(path))


@lru_cache(maxsize=256)
def _compiled(body: Body, architecture: int | None) -> tuple[Kernel, Library]:
    kernel, host = schedule(body), toolchain.host()
    cuda = [nvrtc.Target(architecture)] if architecture else []
    return kernel, Library(build([kernel], "", host, cuda), host.suffix)


@dataclass(frozen=True)
class _Plan:
    group: Extract
    kernel: Kernel
    library: Library


class _Launcher:
    def __init__(self, source: Source) -> None:
        not_inlined = inline(source.model, backend.knows, ())
        self._source, self._graph = source, source.model.graph
        self._inputs = {value.name or "": value for value in self._graph.inputs}
        self._required = [name for name, value in self._inputs.items() if not value.is_initializer()]
        self._nodes = [node for node in self._graph if not is_op(node, "Constant")]
        self._computed = [v for v in dict.fromkeys(self._graph.outputs) if v.producer() in self._nodes]
        self._plans: dict[Any, _Plan] = {}
        for node in self._nodes:
            if not backend.knows(node.domain, node.op_type):
                refusal = f"the node {label(node)!r} is a {node.op_type!r}, which cannot be in a kernel"
                reason = not_inlined.get(node.op_identifier())
                raise Unsupported(f"{refusal}: {reason}" if reason else refusal)
        self._on_host = read_on_host(self._nodes, source.model.opset_imports, backend)

    def __call__(self, inputs: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
        arrays = self._bind(inputs)
        architecture = gpu.architecture() if any(map(gpu.holds, arrays.values())) else None
        if self._computed:
            key = (
                architecture,
                *((v, a.dtype, a.shape if v in self._on_host else a.ndim) for v, a in arrays.items()),
            )
            plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(arrays, architecture))
            run = plan.library.run_on_gpu if architecture else plan.library.run
            try:
                results = run(plan.kernel, [self._array(value, arrays) for value in plan.group.inputs])
            except KernelError as error:
                raise OnnxfuseError(f"node {label(plan.group.nodes[error.step])!r}: {error}") from None
            arrays.update(zip(self._computed, results, strict=True))
        copy = gpu.cupy().array if architecture else np.array
        return [
            arrays[v] if v in self._computed else copy(self._array(v, arrays)) for v in self._graph.outputs
        ]

    def _bind(self, inputs: Mapping[str, Any] | Sequence[Any]) -> dict[ir.Value, Array]:
        named = inputs if isinstance(inputs, Mapping) else dict(zip(self._required, inputs, strict=False))
        if len(named) != len(inputs) or not set(self._required) <= set(named) <= set(self._inputs):
            raise OnnxfuseError(f"the model's inputs are {', '.join(map(repr, self._required))}")
        return {self._inputs[name]: a if gpu.holds(a) else np.asarray(a) for name, a in named.items()}

    def _array(self, value: ir.Value, arrays: Mapping[ir.Value, Array]) -> Array:
        if value in arrays:
            return arrays[value]
        tensor = value.const_value or constant(value)
        if tensor is None:
            raise Unsupported(f"{value.name!r} is not a dense tensor")
        if isinstance(tensor, ir.ExternalTensor):
            content = b"".join(self._source.weights.chunks(ir.serde.serialize_tensor(tensor)))
            return np.frombuffer(content, tensor.dtype.numpy()).reshape(tensor.shape.numpy())
        return tensor.numpy()

    def _plan(self, arrays: Mapping[ir.Value, Array], architecture: int | None) -> _Plan:
        for value, array in arrays.items():
            if value.dtype is None or array.dtype != value.dtype.numpy():
                raise OnnxfuseError(f"the input {value.name!r} must be {value.dtype}, not {array.dtype}")

        def describe(value: ir.Value) -> Input | Constant:
            array = self._array(value, arrays)
            dtype = ir.DataType.from_numpy(array.dtype)
            on_host = value in self._on_host and array.size <= MAX_ITEMS
            if value not in arrays and (array.size == 1 or on_host):
                return Constant(dtype, array.shape, array.tobytes())
            if on_host:
                return Input.on_host(dtype, array.shape, array.ravel().tolist() if dtype.is_integer() else ())
            declared = (
                value.shape if value in arrays and value.shape and len(value.shape) == array.ndim else None
            )
            return Input(dtype, tuple(size == 1 for size in declared or array.shape), None, array.shape)

        group = extract(self._nodes, self._computed, self._source.model.opset_imports, describe)
        return _Plan(group, *_compiled(group.body, architecture))
