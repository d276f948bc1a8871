"""The ONNX ops that kernels compute. Importing a module of definitions fills the table."""

from onnxfuse.kernels.ops import activations, arithmetic, conversion, logic
from onnxfuse.kernels.ops.table import knows, lookup

__all__ = ["activations", "arithmetic", "conversion", "knows", "logic", "lookup"]
