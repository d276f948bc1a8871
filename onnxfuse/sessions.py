"""onnxruntime sessions with a fused model's library registered."""

from __future__ import annotations

import os
import warnings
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

type PathLike = str | os.PathLike[str]
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

# onnxruntime refuses a domain that is registered twice on the same options.
_registered: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def session(
    model: PathLike, options: Any = None, providers: Sequence[Any] | None = None, fused: bool = True
) -> Any:
    """An onnxruntime.InferenceSession of a fused model.

    Args:
        model: The path of the fused model. Its library must be beside it.
        options: An onnxruntime.SessionOptions, on which the library is registered.
        providers: Execution providers, as onnxruntime takes them. By default CUDA comes first if both
            onnxruntime and the library have it.
        fused: If false, no library is loaded, and onnxruntime runs the original nodes.
    """
    options = runtime().SessionOptions() if options is None else options
    available = runtime().get_available_providers()
    library = library_of(Path(model)) if fused else None
    if providers is None:
        providers = [CUDA, CPU] if library and library.has_cuda and CUDA in available else [CPU]
    wants_cuda = CUDA in [provider if isinstance(provider, str) else provider[0] for provider in providers]
    if library and library.domain and not library.has_cuda and wants_cuda and CUDA in available:
        # Its kernels would pull each group's tensors to the host and back.
        advice = "optimize with --device cuda for GPU kernels"
        warnings.warn(f"the library is for the CPU, so the plain nodes run; {advice}", stacklevel=2)
    elif library:
        _register(library, options)
    return runtime().InferenceSession(model, options, providers=providers)


def session_options(*models: PathLike) -> Any:
    """An onnxruntime.SessionOptions with the libraries of these fused models registered."""
    options = runtime().SessionOptions()
    for model in models:
        _register(library_of(Path(model)), options)
    return options


def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise OnnxfuseError("running a model needs onnxruntime: pip install onnxruntime") from None
    return onnxruntime


def library_of(model: Path) -> Library:
    """The library beside a fused model. Raises OnnxfuseError unless it was built for that model."""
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
    return library


def _register(library: Library, options: Any) -> None:
    if library.domain not in _registered.setdefault(options, set()):
        options.register_custom_ops_library(str(library.path))
        _registered[options].add(library.domain)
