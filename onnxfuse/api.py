"""Optimising a model, from Python."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnxfuse import pipeline
from onnxfuse.customops import gpu, nvrtc, toolchain
from onnxfuse.devices import Device
from onnxfuse.errors import OnnxfuseError, about, damage_reported
from onnxfuse.modelfile.read import ModelLike, read
from onnxfuse.pipeline import Progress, Result
from onnxfuse.rewriters.fuse import Choices

DEVICES = ("auto", "cpu", "cuda")


def _quiet(stage: str, done: int, total: int) -> None:
    pass


def optimize(
    model: ModelLike,
    output: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    cuda_architectures: Sequence[int] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    skip: Collection[str] = (),
    fuse_all: bool = False,
    check: bool = True,
    progress: Progress = _quiet,
) -> Result:
    """Write a fused model and its library. Raises OnnxfuseError, having written nothing, if that fails.

    Args:
        model: A path, an onnx.ModelProto, an onnx_ir.Model or an onnx-graphsurgeon Graph. It is not changed.
        output: The fused model's path; by default, `model.fused.onnx` beside `model.onnx`.
        device: "cpu"; "cuda", which also builds CPU kernels; or "auto", which is "cuda" if a GPU is usable.
        cuda_architectures: Such as 80 and 90; by default, the common ones. Later GPUs are served by PTX.
        shapes: Typical shapes of inputs, by name. They steer what is fused, and never freeze the model.
        inputs: Typical inputs, by name, to the same end. The check runs the model on them.
        skip: Op types and node names to leave out of groups.
        fuse_all: Group all that can be grouped, whether or not that is faster.
        check: Compare each kernel with its ONNX nodes, and the fused model with the original.
        progress: Called with a stage's name, and how many of how many of its pieces are done.
    """
    cuda = _cuda_targets(device, cuda_architectures)
    if output is None:
        if not isinstance(model, str | os.PathLike):
            raise ValueError("a model that is not a path needs an output path")
        output = f"{os.fspath(model).removesuffix('.onnx')}.fused.onnx"
    with about(model):
        progress("Reading", 0, 1)
        source = read(model)
        arrays = {name: np.asarray(array) for name, array in (inputs or {}).items()}
        samples = {**(shapes or {}), **{name: array.shape for name, array in arrays.items()}}
        skipped = sorted([skip] if isinstance(skip, str) else skip)
        typical = {name: tuple(map(int, samples[name])) for name in sorted(samples)}
        choices = Choices(Device.CUDA if cuda else Device.CPU, fuse_all, skipped, typical)
        _validate(source.model, choices)
        with damage_reported():
            return pipeline.run(source, Path(output), choices, cuda, arrays if check else None, progress)


def build(
    fused: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    cuda_architectures: Sequence[int] = (),
    progress: Progress = _quiet,
) -> Path:
    """Write a fused model's library again, from that model alone, and return its path."""
    cuda = _cuda_targets(device, cuda_architectures)
    with about(fused), damage_reported():
        return pipeline.rebuild(Path(fused), Path(output) if output else None, cuda, progress)


def can_fuse(device: str = "cpu") -> bool:
    """Whether kernels for a device, "cpu" or "cuda", can be built on this machine. No GPU is needed."""
    try:
        with about(None):
            _cuda_targets(device, ())
            toolchain.host().compile("int onnxfuse;")
    except OnnxfuseError:
        return False
    return True


def _cuda_targets(device: str, architectures: Sequence[int]) -> list[nvrtc.Target]:
    """None for the CPU."""
    if device not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
    if device == "auto":
        device = "cuda" if architectures or (gpu.is_usable() and can_fuse("cuda")) else "cpu"
    return nvrtc.targets(architectures) if device == "cuda" else []


def _validate(model: ir.Model, choices: Choices) -> None:
    declared = {value.name: value.shape for value in model.graph.inputs}
    for name, shape in choices.samples.items():
        if name not in declared:
            raise OnnxfuseError(f"it has no input {name!r}; its inputs are {', '.join(map(repr, declared))}")
        if (sizes := declared[name]) is not None:
            fixed = [(a, b) for a, b in zip(sizes, shape, strict=False) if isinstance(a, int) and a >= 0]
            if len(sizes) != len(shape) or any(a != b for a, b in fixed):
                raise OnnxfuseError(f"the shape {list(shape)} does not fit {name!r}, which is {str(sizes)!r}")
