"""onnxruntime sessions with a fused model's library registered."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from onnxfuse.customops import toolchain
from onnxfuse.customops.library import Library
from onnxfuse.errors import OnnxfuseError, about
from onnxfuse.files import library_path
from onnxfuse.format.groups import stored
from onnxfuse.modelfile.read import parse

PathLike = str | os.PathLike[str]

# onnxruntime refuses a domain that is registered twice on the same options.
_registered: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def session(
    model: PathLike, options: Any = None, providers: Sequence[Any] | None = None, fused: bool = True
) -> Any:
    """An onnxruntime.InferenceSession of a fused model.

    Args:
        model: The path of the fused model. Its library must be beside it.
        options: An onnxruntime.SessionOptions, on which the library is registered.
        providers: Execution providers, as onnxruntime takes them.
        fused: If false, no library is loaded, and onnxruntime runs the original nodes.
    """
    options = runtime().SessionOptions() if options is None else options
    if fused:
        _register(Path(model), options)
    return runtime().InferenceSession(model, options, providers=providers or ["CPUExecutionProvider"])


def session_options(*models: PathLike) -> Any:
    """An onnxruntime.SessionOptions with the libraries of these fused models registered."""
    options = runtime().SessionOptions()
    for model in models:
        _register(Path(model), options)
    return options


def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise OnnxfuseError("running a model needs onnxruntime: pip install onnxruntime") from None
    return onnxruntime


def _register(model: Path, options: Any) -> None:
    suffix = toolchain.host().suffix
    path = library_path(model, suffix)
    advice = "make it again with `onnxfuse build`"
    with about(model):
        domain, bodies = stored(parse(model))
        if not path.is_file():
            raise OnnxfuseError(f"its library {path.name!r} is missing; {advice}")
        try:
            library = Library(path.read_bytes(), suffix)
        except OnnxfuseError as error:
            raise OnnxfuseError(f"its library {path.name!r} {error}; {advice}") from None
        if library.domain != domain or not all(body.name in library for body in bodies):
            raise OnnxfuseError(f"its library {path.name!r} was built for another model; {advice}")
    if domain not in _registered.setdefault(options, set()):
        options.register_custom_ops_library(str(library.path))
        _registered[options].add(domain)
