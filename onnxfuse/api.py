"""The commands, as Python functions."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxfuse import pipeline
from onnxfuse.benching.measure import measure
from onnxfuse.benching.setting import Setting
from onnxfuse.checking.whole import Job
from onnxfuse.customops import gpu, nvrtc, toolchain
from onnxfuse.devices import Device
from onnxfuse.errors import OnnxfuseError, about, damage_reported
from onnxfuse.explaining import explanation
from onnxfuse.explaining.page import page
from onnxfuse.files import check_destinations, staged
from onnxfuse.format import groups
from onnxfuse.format.body import Array
from onnxfuse.modelfile.read import ModelLike, Source, read
from onnxfuse.modelfile.write import skeleton_of
from onnxfuse.pipeline import Plan, Progress, Result
from onnxfuse.rewriters.choosing import Choices
from onnxfuse.sessions import PathLike, library_of

DEVICES = ("auto", "cpu", "cuda")

type Shapes = Mapping[str, Sequence[int]]


def _quiet(stage: str, done: int, total: int) -> None:
    pass


def optimize(
    model: ModelLike,
    output: PathLike | None = None,
    *,
    device: str = "auto",
    target: str | None = None,
    cuda_architectures: Sequence[int] = (),
    shapes: Shapes | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    skip: Collection[str] = (),
    fuse_all: bool = False,
    check: bool = True,
    bench: bool = False,
    threads: int = 0,
    progress: Progress = _quiet,
) -> Result:
    """Write a fused model and its library. Raises OnnxfuseError, having written nothing, if that fails.

    Args:
        model: A path, an onnx.ModelProto, an onnx_ir.Model or an onnx-graphsurgeon Graph. It is not changed.
        output: The fused model's path; by default, `model.fused.onnx` beside `model.onnx`.
        device: "cpu"; "cuda", which also builds CPU kernels; or "auto", which is "cuda" if a GPU is usable.
        target: "linux-x86_64", "linux-aarch64", "macos-arm64" or "windows-x86_64"; by default, this machine.
        cuda_architectures: Such as 80 and 90; by default, the common ones. Later GPUs are served by PTX.
        shapes: Typical shapes of inputs, by name. They steer what is fused, and never freeze the model.
        inputs: Typical inputs, by name, to the same end. The check runs the model on them.
        skip: Op types and node names to leave out of groups.
        fuse_all: Group all that can be grouped, whether or not that is faster.
        check: Compare each kernel with its ONNX nodes, and the fused model with the original.
        bench: Time the fused model against the original, and undo groups that are slower than their nodes.
        threads: How many threads `bench` gives onnxruntime; by default, onnxruntime chooses.
        progress: Called with a stage's name, and how many of how many of its pieces are done.
    """
    if output is None:
        if not isinstance(model, str | os.PathLike):
            raise ValueError("a model that is not a path needs an output path")
        output = f"{os.fspath(model).removesuffix('.onnx')}.fused.onnx"
    arrays = _arrays(inputs)
    choices = _choices(_device(device, cuda_architectures), shapes, arrays, skip, fuse_all)
    cuda = _cuda_targets(choices.device, cuda_architectures)
    setting = Setting(choices.device, threads) if bench else None
    plan = Plan(choices, toolchain.for_target(target), cuda, arrays, check, setting)
    if bench and not plan.target.runs_here:
        raise OnnxfuseError(f"this machine cannot time a library for {target}; run `onnxfuse bench` there")
    with about(model):
        progress("Reading", 0, 1)
        source = _read(model, choices)
        with damage_reported():
            return pipeline.run(source, partial(read, model), Path(output), plan, progress)


def explain(
    model: ModelLike,
    *,
    device: str = "auto",
    shapes: Shapes | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    skip: Collection[str] = (),
    fuse_all: bool = False,
    source: str | None = None,
    html: PathLike | None = None,
) -> dict[str, Any]:
    """What fuses, what does not, and why: what `onnxfuse explain --json` prints. Nothing is compiled.

    Args:
        model: An original model, as `optimize` takes it, or a fused one, whose groups are shown as they are.
        source: A group whose code is wanted: its name, its number, or the name of one of its nodes.
        html: Where to write the explanation as a web page.

    The other arguments are those of `optimize`.
    """
    choices = _choices(_device(device), shapes, _arrays(inputs), skip, fuse_all)
    with about(model):
        given = _read(model, choices)
        if html is not None:
            check_destinations([Path(html)], given.files)
        with damage_reported():
            explained = explanation.explain(given, choices, source)
        if html is not None:
            title = given.origin.name if given.origin else "model"
            with staged(Path(html)) as draft:
                draft.write_text(page(title, explained), encoding="utf-8")
    return explained


def bench(
    model: PathLike,
    *,
    device: str = "auto",
    threads: int = 0,
    shapes: Shapes | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    skip: Collection[str] = (),
    fuse_all: bool = False,
    progress: Progress = _quiet,
) -> dict[str, Any]:
    """Time a model with and without fusion, and return what `onnxfuse bench --json` prints.

    Args:
        model: The path of an original model, which is fused in a temporary folder; or that of a fused one,
            with its library beside it, which is timed against its own plain nodes.

    The other arguments are those of `optimize`. Inputs that are not given are made up.
    """
    path, arrays = Path(model), _arrays(inputs)
    choices = _choices(_device(device), shapes, arrays, skip, fuse_all)
    with about(model):
        source = _read(path, choices)
        with damage_reported():
            skeleton = skeleton_of(source)
    library = library_of(path) if groups.calls(skeleton) else None
    lacks_cuda = library and not library.has_cuda
    if lacks_cuda and device == "cuda":
        raise OnnxfuseError(f"the library of {str(path)!r} is for the CPU; optimize with --device cuda")
    setting = Setting(Device.CPU if lacks_cuda else choices.device, threads)
    with about(model), damage_reported():
        if library:
            job = Job(path, path, library.path, skeleton, arrays, choices.samples)
            return measure(job, setting, progress)
        plan = Plan(choices, toolchain.host(), _cuda_targets(choices.device, ()), arrays, check=False)
        return pipeline.trial(source, plan, setting, progress)


def build(
    fused: PathLike,
    output: PathLike | None = None,
    *,
    device: str = "auto",
    target: str | None = None,
    cuda_architectures: Sequence[int] = (),
    progress: Progress = _quiet,
) -> Path:
    """Write a fused model's library again, from that model alone, and return its path.

    By default it goes beside the model. The other arguments are those of `optimize`.
    """
    cuda = _cuda_targets(_device(device, cuda_architectures), cuda_architectures)
    chain = toolchain.for_target(target)
    with about(fused), damage_reported():
        return pipeline.rebuild(Path(fused), Path(output) if output else None, chain, cuda, progress)


def can_fuse(device: str = "cpu") -> bool:
    """Whether kernels for a device, "cpu" or "cuda", can be built on this machine. No GPU is needed."""
    try:
        with about(None):
            _cuda_targets(_device(device), ())
            toolchain.host().compile("int onnxfuse;")
    except OnnxfuseError:
        return False
    return True


def _device(name: str, architectures: Sequence[int] = ()) -> Device:
    if name not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(DEVICES)}, not {name!r}")
    if name == "auto":
        return Device.CUDA if architectures or (gpu.is_usable() and can_fuse("cuda")) else Device.CPU
    return Device(name)


def _cuda_targets(device: Device, architectures: Sequence[int]) -> list[nvrtc.Target]:
    return nvrtc.targets(architectures) if device is Device.CUDA else []


def _arrays(inputs: Mapping[str, ArrayLike] | None) -> dict[str, Array]:
    return {name: np.asarray(array) for name, array in (inputs or {}).items()}


def _choices(
    device: Device, shapes: Shapes | None, arrays: Mapping[str, Array], skip: Collection[str], fuse_all: bool
) -> Choices:
    samples = {**(shapes or {}), **{name: array.shape for name, array in arrays.items()}}
    typical = {name: tuple(map(int, samples[name])) for name in sorted(samples)}
    return Choices(device, fuse_all, sorted([skip] if isinstance(skip, str) else skip), typical)


def _read(model: ModelLike, choices: Choices) -> Source:
    """Raises OnnxfuseError if the typical shapes do not fit the model."""
    source = read(model)
    declared = {value.name: value.shape for value in source.model.graph.inputs}
    for name, shape in choices.samples.items():
        if name not in declared:
            raise OnnxfuseError(f"it has no input {name!r}; its inputs are {', '.join(map(repr, declared))}")
        if (sizes := declared[name]) is not None:
            fixed = [(a, b) for a, b in zip(sizes, shape, strict=False) if isinstance(a, int) and a >= 0]
            if len(sizes) != len(shape) or any(a != b for a, b in fixed):
                raise OnnxfuseError(f"the shape {list(shape)} does not fit {name!r}, which is {str(sizes)!r}")
    return source
