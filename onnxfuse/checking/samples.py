"""Inputs for a kernel: shapes that reach each of its paths, and values that include the awkward ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxfuse.format.body import Array
from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.lower import sources
from onnxfuse.kernels.schedule import Kernel

Shape = tuple[int, ...]

# Sizes from the innermost axis outwards; further axes get 1. They are: rows with a head, whole vectors and a
# tail; rows that are joined into tiles; one element; none.
_LAYOUTS = ((547, 2, 2), (3, 41, 3, 2, 2), (), (5, 0, 2))
_MIXED = (67, 3, 2, 2, 2, 2)
_AWKWARD = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, np.inf, -np.inf, np.nan, 1e-40, 1e-20, 3e4, -100.0, 1e30)


def shapes(kernel: Kernel, rng: np.random.Generator) -> Iterator[list[Shape]]:
    sizes = [size for buffer in kernel.inputs for size in buffer.shape]
    expected = {size for size in sizes if not kernel.body.inputs[size.attr[0]].unit[size.attr[1]]}
    for layout in _LAYOUTS:
        yield _fit(kernel, layout, expected)
    # What is expected to be 1 may not be, and anything may turn out to be.
    for _ in range(2):
        yield _fit(kernel, _MIXED, {size for size in sizes if rng.random() < 0.7})


def _fit(kernel: Kernel, layout: Shape, large: set[Value]) -> list[Shape]:
    """Shapes that broadcast together, in which only the sizes in `large` are other than 1."""
    depth = {size: len(x.shape) - k for x in kernel.inputs for k, size in enumerate(x.shape) if size in large}
    for check in kernel.checks:
        if len(check.sizes) == 1:
            depth = {size: level for size, level in depth.items() if size not in sources(check.sizes[0])}
    # Sizes that meet take the outermost of their places: a channel's scale has one axis, and its input more.
    for check in kernel.checks * 2:
        met = [source for size in check.sizes for source in sources(size) if source in depth]
        depth.update(dict.fromkeys(met, max((depth[source] for source in met), default=0)))
    by_depth: Mapping[int, int] = dict(zip(sorted(set(depth.values())), layout, strict=False))
    return [tuple(by_depth.get(depth.get(size, 0), 1) for size in x.shape) for x in kernel.inputs]


def array(dtype: np.dtype[Any], shape: Shape, rng: np.random.Generator, tame: bool) -> Array:
    """A tame array is small and positive, so that it suits a logarithm or a divisor."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        small = rng.integers(1 if tame or not limits.min else -9, 10, shape).astype(dtype)
        wild = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return np.asarray(small if tame else np.where(rng.random(shape) < 0.3, wild, small))
    values = rng.uniform(0.1, 1.9, shape) if tame else rng.normal(0, 2, shape)
    with np.errstate(all="ignore"):
        return np.where(
            rng.random(shape) < (0 if tame else 0.05), rng.choice(_AWKWARD, shape), values
        ).astype(dtype)
