"""Axes of two to four elements, written out one by one: a CPU then has a pixel or a box in its registers.

That holds only for those very sizes, so it makes a second plan, beside the one that serves any.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from onnxfuse.kernels.cpu.bundles import seats
from onnxfuse.kernels.example import Example
from onnxfuse.kernels.folds import Fold
from onnxfuse.kernels.ir import Value, walk
from onnxfuse.kernels.lower import Lowered
from onnxfuse.kernels.nests import MAX_CHANNELS, Nest
from onnxfuse.kernels.pieces import Piece, viewed
from onnxfuse.kernels.sizes import ONE, Shape, whole
from onnxfuse.kernels.stages import Stage
from onnxfuse.kernels.tensors import Tensor, Walk, each

# A tensor of fewer elements does not repay a second plan.
LEAST_ELEMENTS = 256
# In float32 additions: what it costs to stage an element, and what a maximum costs more than a sum.
STAGING, MAXIMUM = 6, 4
# The second plan must seem this many times faster.
WORTHWHILE = 1.3


def small_sizes(tensors: Sequence[Tensor], example: Example) -> dict[Value, int] | None:
    """The inputs' sizes that set the axes to be written out, with their figures; None for no such axes."""
    axes: set[Value] = set()
    for tensor in (tensor for tensor in tensors if tensor.op != "known"):
        shape = tensor.operands[0].shape if tensor.op == "reduce" else tensor.shape
        if example.count(shape) >= LEAST_ELEMENTS:
            long = [size for size in shape if example[size] != 1]
            reduced = [shape[axis] for axis in tensor.attr[1]] if tensor.op == "reduce" else []
            axes.update(long[-1:], reduced if example.count(reduced) <= MAX_CHANNELS else ())
    small = [size for size in axes if 1 < example[size] <= MAX_CHANNELS]
    sizes = [value for value in walk(small) if value.op == "size"]
    return {size: example[size] for size in sizes if example[size] <= MAX_CHANNELS} if small else None


def channels(shape: Shape, example: Example) -> tuple[int, int]:
    """The innermost axis of several elements, with its size if that is small and fixed, and otherwise 1."""
    axis = max((k for k, size in enumerate(shape) if example[size] != 1), default=0)
    own = shape[axis : axis + 1]
    return axis, example.count(own) if _are_few(own) else 1


def _are_few(sizes: Sequence[Value]) -> bool:
    is_fixed = all(size.op == "const" for size in sizes)
    return is_fixed and 0 < math.prod(int(size.number) for size in sizes) <= MAX_CHANNELS


def without_small_totals(lowered: Lowered) -> Lowered:
    """A reduction of a few elements becomes an elementwise op on slices."""
    new: dict[Tensor, Tensor] = {}
    for tensor in lowered.tensors:
        operands = [new[operand] for operand in tensor.operands]
        if tensor.op == "reduce" and _are_few([operands[0].shape[axis] for axis in tensor.attr[1]]):
            fold, axes = tensor.attr
            new[tensor] = each(partial(_folded, fold), *_slices(operands[0], axes), dtype=tensor.dtype)
        else:
            new[tensor] = tensor.graph.add(tensor.op, tensor.dtype, tensor.shape, operands, tensor.attr)
    graph = lowered.outputs[0].graph
    return replace(lowered, tensors=tuple(graph.tensors), outputs=tuple(new[y] for y in lowered.outputs))


def _folded(fold: Fold, *elements: Value) -> Value:
    return reduce(fold.combine, elements)


def _slices(x: Tensor, axes: Sequence[int]) -> list[Tensor]:
    parts = [x]
    for axis in axes:
        places = range(int(x.shape[axis].number))
        parts = [part.sliced(axis, whole(k), ONE) for part, k in itertools.product(parts, places)]
    return parts


def by_channel(stage: Stage, example: Example) -> Iterator[Stage]:
    """A stage for each place along the innermost axis, if there are few."""
    axis, count = channels(stage.shape, example)
    if stage.fold or count == 1:
        yield stage
        return
    shape = (*stage.shape[:axis], ONE, *stage.shape[axis + 1 :])
    for place in range(count):
        walks = [Walk(k, whole(place), ONE, False) if k == axis else Walk(k) for k in range(len(shape))]
        target, value = (viewed(Piece(x), walks, shape).element for x in (stage.target, stage.value))
        yield Stage(shape, target, value)


def is_faster(unrolled: Sequence[Nest], general: Sequence[Nest]) -> bool:
    return WORTHWHILE * sum(map(_cost, unrolled)) < sum(map(_cost, general))


def _cost(nest: Nest) -> int:
    rows = math.prod(size for axis, size in enumerate(nest.sizes) if axis not in nest.reduced)
    work = sum(nest.work(each) * (rows if each.once else math.prod(nest.sizes)) for each in nest.passes)
    work += MAXIMUM * sum(stage.fold is Fold.MAX for stage in nest.stages) * math.prod(nest.sizes)
    return work + STAGING * sum(nest.elements(x) for x in nest.operands if _is_staged(nest, x))


def _is_staged(nest: Nest, x: Value) -> bool:
    if not nest.long_axes:
        return False
    if nest.sizes[along := nest.long_axes[-1]] <= MAX_CHANNELS:
        return not nest.is_dense(x)
    return nest.strides[x][along] not in (0, 1) and not seats(nest)[x].period
