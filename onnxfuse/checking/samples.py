"""Inputs for a kernel: shapes that reach each of its paths, and values that include the awkward ones."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from onnxfuse.format.body import Array
from onnxfuse.kernels.example import Example, fixed_sizes, variables
from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.schedule import Kernel

type Shape = tuple[int, ...]

# Sizes from the innermost axis outwards; further axes get 1. They are: rows with a head, whole vectors and a
# tail; rows that are joined into tiles; long columns; one element; none.
_LAYOUTS = ((547, 2, 2), (3, 41, 3, 2, 2), (37, 83), (), (5, 0, 2))
_MIXED = (67, 3, 2, 2, 2, 2)
# No sample has a tensor of more elements than the first. One that is shrunk for its size stops at the second.
_MOST, _ENOUGH = 2**21, 2**14
_AWKWARD = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, np.inf, -np.inf, np.nan, 1e-40, 1e-20, 3e4, -100.0, 1e30)


def examples(kernel: Kernel, rng: np.random.Generator) -> Iterator[Example]:
    """Sizes that fit together. They come from the kernel's own example, one change at a time."""
    sampler = _Sampler(kernel)
    mixed = sampler.laid_out(_MIXED)
    found = [
        *map(sampler.laid_out, _LAYOUTS),
        sampler.shrunk(),
        *(sampler.surprising(mixed, rng) for _ in range(2)),
    ]
    if kernel.unrolled:
        assumed = {size for x in kernel.inputs for size in x.shape}
        assumed -= {size for x in kernel.unrolled.inputs for size in x.shape}
        found += map(_Sampler(kernel, assumed).laid_out, _LAYOUTS[:2])
    distinct = {tuple(example.figures.values()): example for example in found}
    return (x for x in distinct.values() if sampler.is_valid(x) and sampler.elements(x) <= _MOST)


class _Sampler:
    def __init__(self, kernel: Kernel, frozen: Collection[Value] = ()) -> None:
        self._kernel, self._start = kernel, kernel.example
        fixed = fixed_sizes(kernel.body)
        self._depths = {
            size: len(x.shape) - k
            for x in kernel.inputs
            for k, size in enumerate(x.shape)
            if size not in fixed
        }
        self._units = [size for size in self._depths if self._start[size] == 1]
        self._frozen = {*fixed, *self._units, *frozen}
        # Sizes that are equal change together, the innermost first.
        by_depth = sorted(
            self._depths.keys() - self._frozen, key=lambda size: (self._depths[size], size.attr)
        )
        self._classes = [
            [v for v, other in self._start.figures.items() if other == figure and v not in self._frozen]
            for figure in dict.fromkeys(self._start.of(by_depth))
        ]

    def is_valid(self, example: Example) -> bool:
        return example.passes(self._kernel.checks) == len(self._kernel.checks)

    def elements(self, example: Example) -> int:
        return max(example.count(tensor.shape) for tensor in self._kernel.tensors)

    def _filled(self, example: Example) -> int:
        return sum(example.count(output.shape) > 0 for output in self._kernel.outputs)

    def _changed(self, example: Example, sizes: Sequence[Value], figure: int) -> Example:
        new = example.with_(sizes, figure).repaired(self._kernel.checks, self._frozen)
        grows = self.elements(new) > max(self.elements(example), 16 * _ENOUGH)
        empties = figure and self._filled(new) < self._filled(example)
        return new if self.is_valid(new) and not ((grows or empties) and self.is_valid(example)) else example

    def laid_out(self, layout: Shape) -> Example:
        example = self._start
        for place, sizes in reversed(list(enumerate(self._classes))):
            example = self._changed(example, sizes, layout[place] if place < len(layout) else 1)
        return example

    def shrunk(self) -> Example:
        """The inner sizes stay as they are, for the sake of slices and splits that are written for them."""
        example = self._start
        for sizes in reversed(self._classes):
            if self.elements(example) > _ENOUGH and example[sizes[0]] > 3:
                example = self._changed(example, sizes, 3)
        return example

    def surprising(self, example: Example, rng: np.random.Generator) -> Example:
        """What is expected to be 1 may not be, and anything may turn out to be."""
        for size in (size for size in self._depths if rng.random() < 0.4):
            others = rng.permutation(sorted(set(example.of(self._depths)) - {1} or {2})).tolist()
            tried = (example.with_([size], figure) for figure in (others if example[size] == 1 else [1]))
            example = next(
                (x for x in tried if self.is_valid(x) and self.elements(x) <= 2 * _ENOUGH), example
            )
        return example


def arrays(kernel: Kernel, example: Example, rng: np.random.Generator, tame: bool) -> list[Array]:
    gathered = [size for x in kernel.tensors if x.op == "take" for size in example.of(x.operands[0].shape)]
    reach = min((size for size in gathered if size > 1), default=1)
    inputs = []
    for number, (buffer, kind) in enumerate(zip(kernel.inputs, kernel.body.inputs, strict=True)):
        dtype, shape = buffer.dtype.numpy(), example.of(buffer.shape)
        if kind.fixed is not None:
            inputs.append(np.reshape(example.of(variables(kernel.body, number)), shape).astype(dtype))
        elif gathered and dtype in (np.int32, np.int64):
            inputs.append(np.asarray(rng.integers(0 if tame else -reach, reach, shape, dtype)))
        else:
            inputs.append(array(dtype, shape, rng, tame))
    return inputs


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
