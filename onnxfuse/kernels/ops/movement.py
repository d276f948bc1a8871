"""Ops that move elements to places that the shapes alone decide. Each is an index map, and costs no pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnxfuse.errors import Unsupported
from onnxfuse.format.body import Constant
from onnxfuse.kernels.dtypes import SUPPORTED, in_memory
from onnxfuse.kernels.functions.casts import decode
from onnxfuse.kernels.ir import Value, make
from onnxfuse.kernels.ops.table import Role, tensor_op
from onnxfuse.kernels.sizes import (
    FALSE,
    HUGE,
    ONE,
    TRUE,
    ZERO,
    all_of,
    any_of,
    choose,
    count,
    equal,
    is_negative,
    least,
    minus,
    most,
    over,
    plus,
    times,
    whole,
)
from onnxfuse.kernels.tensors import Graph, Tensor, joined

T, HOST, FIXED = Role.TENSOR, Role.HOST, Role.FIXED

# What was an attribute in an op's first versions is an input in the later ones.
type Numbers = Tensor | Sequence[int]


def items(numbers: Numbers) -> list[Value]:
    return numbers.items if isinstance(numbers, Tensor) else list(map(whole, numbers))


def embedded(graph: Graph, constant: Constant) -> Tensor:
    if constant.dtype not in SUPPORTED:
        raise Unsupported(f"type {constant.dtype.name.lower()} is not supported")
    stored = [make("const", in_memory(constant.dtype), (), x.tobytes()) for x in constant.numpy().flat]
    elements = np.array([decode(value, constant.dtype) for value in stored], object)
    return graph.known(elements.reshape(constant.shape), constant.dtype)


def for_axis(x: Tensor, axis: int, axes: Sequence[Value], numbers: Sequence[Value], default: Value) -> Value:
    """The one of `numbers` that `axes` gives to an axis of x."""
    if len(axes) != len(numbers):
        raise Unsupported("its operands differ in length")
    for named, number in zip(axes, numbers, strict=True):
        x.graph.require(all_of([named >= -x.rank, named < x.rank]), "it has no axis {}", named)
        default = choose(any_of([equal(named, axis), equal(named, axis - x.rank)]), number, default)
    return default


@tensor_op("Shape")
def shape_(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return x.graph.known(x.shape[start:end])


@tensor_op("Size")
def size_(x: Tensor) -> Tensor:
    return x.graph.known(count(x.shape))


@tensor_op("Reshape", T, HOST, since=5)
def reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    asked, total = shape.items, count(x.shape)
    if not allowzero:
        # A zero past the input's last axis copies nothing, and fails the check.
        own = itertools.chain(x.shape, itertools.repeat(whole(-2)))
        asked = [choose(equal(size, 0), mine, size) for size, mine in zip(asked, own, strict=False)]
    free = [all_of([is_negative(size), equal(size, -1)]) for size in asked]
    open_sizes = reduce(plus, (choose(is_free, ONE, ZERO) for is_free in free), ZERO)
    x.graph.require(open_sizes <= 1, "{} sizes are left to be inferred", open_sizes)
    given = x.graph.sized(choose(is_free, ONE, size) for is_free, size in zip(free, asked, strict=True))
    inferred = over(total, count(given))
    if allowzero:  # ONNX forbids 0 beside -1, but exporters write it, and onnxruntime leaves the zeros out
        filled = (count([most(size, ONE) for size in sizes]) for sizes in (x.shape, given))
        inferred = choose(equal(count(given), 0), over(*filled), inferred)
    result = tuple(choose(is_free, inferred, size) for is_free, size in zip(free, given, strict=True))
    x.graph.require(equal(count(result), total), "{} elements do not fit a shape of {}", total, count(given))
    return x.reshaped(result)


@tensor_op("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    if abs(axis) > x.rank:
        raise Unsupported(f"it has no axis {axis}")
    return x.reshaped((count(x.shape[:axis]), count(x.shape[axis:])))


@tensor_op("Squeeze", T, FIXED)
def squeeze(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    if not axes and any(size.op != "const" for size in x.shape):
        raise Unsupported("it names no axes, so its result's rank depends on the sizes")
    dropped = x.axes(axes) if axes else [k for k, size in enumerate(x.shape) if size is ONE]
    for axis in dropped:
        x.graph.require(equal(x.shape[axis], 1), "an axis of size {} cannot be squeezed", x.shape[axis])
    return x.squeezed(dropped)


@tensor_op("Unsqueeze", T, FIXED)
def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.unsqueezed(x.axes(axes, len(axes)))


@tensor_op("Transpose")
def transpose(x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    if perm is not None and sorted(perm) != list(range(x.rank)):
        raise Unsupported("its perm does not fit its input")
    return x.transposed(range(x.rank)[::-1] if perm is None else perm)


@tensor_op("Slice", T, HOST, HOST, HOST, HOST)
def slice_(
    x: Tensor, starts: Numbers, ends: Numbers, axes: Numbers | None = None, steps: Numbers | None = None
) -> Tensor:
    named = items(range(len(items(starts))) if axes is None else axes)
    strides = [ONE] * len(named) if steps is None else items(steps)
    for axis, size in enumerate(x.shape):
        start, end, step = (
            for_axis(x, axis, named, numbers, default)
            for numbers, default in ((items(starts), ZERO), (items(ends), whole(HUGE)), (strides, ONE))
        )
        if start is ZERO and step is ONE and (end >= HUGE) is TRUE:
            continue
        x.graph.require(~equal(step, 0), "its step is 0")
        back = is_negative(step)
        step = most(least(step, whole(HUGE)), whole(-HUGE))
        last = choose(back, size - 1, size)
        start, end = (choose(is_negative(place), place + size, place) for place in (start, end))
        start = ZERO if start is ZERO and back is FALSE else least(most(start, ZERO), last)
        end = least(most(end, choose(back, whole(-1), ZERO)), last)
        span, stride = choose(back, minus(start, end), minus(end, start)), choose(back, -step, step)
        x = x.sliced(axis, start, over(plus(most(span, ZERO), stride - 1), stride), step)
    return x


@tensor_op("Split", T, HOST, since=2)
def split(
    x: Tensor, split: Numbers | None = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    axis = x.axis(axis)
    size = x.shape[axis]
    if split is None or not items(split):
        lengths = [over(size + (outputs - 1), whole(outputs))] * outputs
        if num_outputs:
            lengths[-1] = minus(size, times(lengths[0], whole(outputs - 1)))
    else:
        lengths = items(split)
    for length in lengths:
        x.graph.require(all_of([length >= 0, length <= size]), "no part of {} has size {}", size, length)
    *starts, total = itertools.accumulate(lengths, plus, initial=ZERO)
    x.graph.require(equal(total, size), "parts of {} in all do not make up a size of {}", total, size)
    return [x.sliced(axis, start, length) for start, length in zip(starts, lengths, strict=True)]


@tensor_op("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    """As in onnxruntime, a part of length 0 may have any other sizes."""
    first = parts[0]
    axis = first.axis(axis)
    if any((part.rank, part.dtype) != (first.rank, first.dtype) for part in parts):
        raise Unsupported("its operands differ in rank or type")
    empty = [equal(part.shape[axis], 0) for part in parts]
    shape = list(first.resized(axis, reduce(plus, (part.shape[axis] for part in parts))))
    for k in (k for k in range(first.rank) if k != axis):
        for part, is_empty in zip(parts[::-1], empty[::-1], strict=True):
            shape[k] = choose(is_empty, shape[k], part.shape[k])
        for part, is_empty in zip(parts, empty, strict=True):
            fits = any_of([is_empty, equal(part.shape[k], shape[k])])
            first.graph.require(fits, "sizes {} and {} cannot be joined", shape[k], part.shape[k])
    return joined(parts, axis, tuple(shape))


@tensor_op("Expand", T, HOST, since=8)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expanded(x.graph.broadcast([x.shape, x.graph.sized(shape.items)]))


def _repeated(x: Tensor, factors: Sequence[Value], inner: bool) -> Tensor:
    """Each axis gets a new one beside it, inside or outside, to repeat along."""
    if len(factors) != x.rank:
        raise Unsupported("it does not have one factor for each axis")
    shape: list[Value] = []
    added = []
    for size, factor in zip(x.shape, factors, strict=True):
        added += [] if factor is ONE else [len(shape) + inner]
        shape += [size] if factor is ONE else [size, factor] if inner else [factor, size]
    spread = x.unsqueezed(added).expanded(x.graph.sized(shape))
    return spread.reshaped(tuple(map(times, x.shape, factors)))


@tensor_op("Tile", T, HOST, since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return _repeated(x, repeats.items, inner=False)


@tensor_op("Upsample", T, FIXED, since=7)
@tensor_op("Resize", T, FIXED, since=10)
def upsample(x: Tensor, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    if mode != "nearest" or not all(1 <= scale < 2**20 and scale % 1 == 0 for scale in scales):
        raise Unsupported("it does not repeat each element a whole number of times")
    return _repeated(x, [whole(int(scale)) for scale in scales], inner=True)


@tensor_op("Resize", T, FIXED, FIXED, FIXED, since=11)
def resize(
    x: Tensor,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    axes: Sequence[int] = (),
    **_: object,
) -> Tensor:
    if sizes or not scales:
        raise Unsupported("it is given sizes, not whole factors")
    if coordinate_transformation_mode in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
        repeats = nearest_mode.startswith("round")
    else:
        rounds_down = nearest_mode == "floor" or (nearest_mode == "round_prefer_floor" and max(scales) <= 2)
        repeats = coordinate_transformation_mode == "asymmetric" and rounds_down
    by_axis = dict(zip(map(x.axis, axes), scales, strict=False))
    factors = [by_axis.get(k, 1) for k in range(x.rank)] if axes else scales
    return upsample(x, factors, mode if repeats else "shifted")


def _in_blocks(x: Tensor, axis: int, block: int) -> Value:
    if x.rank != 4 or block < 1:
        raise Unsupported("it needs four axes and a positive block size")
    size = x.shape[axis]
    blocks = over(size, whole(block))
    x.graph.require(equal(blocks * block, size), "a size of {} is not a multiple of {}", size, whole(block))
    return blocks


@tensor_op("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    c, b, (n, _, h, w) = _in_blocks(x, 1, blocksize**2), whole(blocksize), x.shape
    if mode == "DCR":
        blocks = x.reshaped((n, b, b, c, h, w)).transposed([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshaped((n, c, b, b, h, w)).transposed([0, 1, 4, 2, 5, 3])
    return blocks.reshaped((n, c, h * b, w * b))


@tensor_op("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    h, w, b, (n, c, _, _) = (
        _in_blocks(x, 2, blocksize),
        _in_blocks(x, 3, blocksize),
        whole(blocksize),
        x.shape,
    )
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return x.reshaped((n, c, h, b, w, b)).transposed(order).reshaped((n, c * b * b, h, w))
