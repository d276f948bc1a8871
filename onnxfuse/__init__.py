"""Fuses the memory-bound subgraphs of ONNX models into generated kernels for onnxruntime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxfuse.errors import OnnxfuseError

if TYPE_CHECKING:
    from onnxfuse.api import bench, build, can_fuse, explain, optimize
    from onnxfuse.launching import launch
    from onnxfuse.pipeline import Result
    from onnxfuse.registry import register_op
    from onnxfuse.sessions import session, session_options
    from onnxfuse.unfusing import unfuse

__all__ = [
    "OnnxfuseError",
    "Result",
    "bench",
    "build",
    "can_fuse",
    "explain",
    "launch",
    "optimize",
    "register_op",
    "session",
    "session_options",
    "unfuse",
]

# Importing onnx takes longer than `onnxfuse --help` should, so each name is imported on its first use.
_HOMES = {
    "Result": "pipeline",
    "bench": "api",
    "build": "api",
    "can_fuse": "api",
    "explain": "api",
    "launch": "launching",
    "optimize": "api",
    "register_op": "registry",
    "session": "sessions",
    "session_options": "sessions",
    "unfuse": "unfusing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxfuse' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"onnxfuse.{_HOMES[name]}"), name)
    return globals()[name]
