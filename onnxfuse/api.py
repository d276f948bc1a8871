"""Optimising a model, from Python."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnxfuse import pipeline
from onnxfuse.customops import toolchain
from onnxfuse.errors import OnnxfuseError, about
from onnxfuse.modelfile.read import ModelLike, read
from onnxfuse.pipeline import Progress, Result
from onnxfuse.rewriters.fuse import Choices

DEVICES = ("auto", "cpu", "cuda")


def optimize(
    model: ModelLike,
    output: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    skip: Collection[str] = (),
    fuse_all: bool = False,
    check: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Write a fused model and its library. Raises OnnxfuseError, having written nothing, if that fails.

    Args:
        model: A path, an onnx.ModelProto, an onnx_ir.Model or an onnx-graphsurgeon Graph. It is not changed.
        output: The fused model's path; by default, `model.fused.onnx` beside `model.onnx`.
        device: What to fuse for.
        shapes: Typical shapes of inputs, by name. They steer what is fused, and never freeze the model.
        inputs: Typical inputs, by name, to the same end.
        skip: Op types and node names to leave out of groups.
        fuse_all: Group all that can be grouped, whether or not that is faster.
        check: Compare each kernel with its ONNX nodes before anything is written.
        progress: Called with a stage's name, and how many of how many of its pieces are done.
    """
    if device not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
    if output is None:
        if not isinstance(model, str | os.PathLike):
            raise ValueError("a model that is not a path needs an output path")
        output = f"{os.fspath(model).removesuffix('.onnx')}.fused.onnx"
    progress = progress or (lambda stage, done, total: None)
    with about(model):
        if device == "cuda":
            raise OnnxfuseError("this release has no CUDA back end; use --device cpu")
        progress("Reading", 0, 1)
        source = read(model)
        samples = {**(shapes or {}), **{name: np.shape(array) for name, array in (inputs or {}).items()}}
        skipped = sorted([skip] if isinstance(skip, str) else skip)
        choices = Choices(
            fuse_all, skipped, {name: tuple(map(int, samples[name])) for name in sorted(samples)}
        )
        _validate(source.model, choices)
        return pipeline.run(source, Path(output), choices, check, progress)


def build(fused: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Write a fused model's library again, from that model alone, and return its path."""
    with about(fused):
        return pipeline.rebuild(Path(fused), Path(output) if output else None)


def can_fuse(device: str = "cpu") -> bool:
    """Whether kernels for a device, "cpu" or "cuda", can be built on this machine."""
    if device not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
    try:
        with about(None):
            toolchain.host().compile("int onnxfuse;")
    except OnnxfuseError:
        return False
    return device != "cuda"


def _validate(model: ir.Model, choices: Choices) -> None:
    declared = {value.name: value.shape for value in model.graph.inputs}
    for name, shape in choices.samples.items():
        if name not in declared:
            raise OnnxfuseError(f"it has no input {name!r}; its inputs are {', '.join(map(repr, declared))}")
        if (sizes := declared[name]) is not None:
            fixed = [(a, b) for a, b in zip(sizes, shape, strict=False) if isinstance(a, int) and a >= 0]
            if len(sizes) != len(shape) or any(a != b for a, b in fixed):
                raise OnnxfuseError(f"the shape {list(shape)} does not fit {name!r}, which is {str(sizes)!r}")
