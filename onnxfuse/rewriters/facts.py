"""What is known about each value: what is proven, kept apart from what is only expected."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.format.body import Array


@dataclass(frozen=True, eq=False)
class Symbol:
    """A size that is the same wherever this object appears. `name` is the model's own for it."""

    name: str | None = None


@dataclass(frozen=True, eq=False)
class Fact:
    """A tensor of known type and rank.

    `proven` holds on every run. `expected` has the sizes that are likely fixed, and `typical` a likely
    figure for every size: these two steer choices that cost only time when they are wrong. So do
    `items`, the likely elements of a shape. `content` is the whole of a small tensor that is the same on
    every run.
    """

    dtype: ir.DataType
    proven: tuple[int | Symbol, ...]
    expected: tuple[int | str, ...]
    typical: tuple[int, ...]
    items: tuple[int, ...] = ()
    content: Array | None = None

    @property
    def rank(self) -> int:
        return len(self.proven)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.proven)

    @property
    def elements(self) -> int:
        return math.prod(self.typical)

    @property
    def bytes(self) -> float:
        return self.elements * self.dtype.itemsize


type Facts = dict[ir.Value, Fact]
