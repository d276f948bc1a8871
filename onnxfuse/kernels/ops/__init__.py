"""The ONNX ops that kernels compute. Importing a module of definitions fills the table."""

from onnxfuse.kernels.ops import (
    activations,
    arithmetic,
    conversion,
    indexing,
    logic,
    movement,
    normalisations,
    reductions,
)
from onnxfuse.kernels.ops.table import knows, lookup

__all__ = [
    "activations",
    "arithmetic",
    "conversion",
    "indexing",
    "knows",
    "logic",
    "lookup",
    "movement",
    "normalisations",
    "reductions",
]
