"""Ops that compute with indices: they gather, pad, mask, or count."""

from __future__ import annotations

from collections.abc import Callable

from onnxfuse.errors import Unsupported
from onnxfuse.format.body import Constant
from onnxfuse.kernels.dtypes import F32, F64, HALVES, I64
from onnxfuse.kernels.functions.basic import clamp, convert, select, unless
from onnxfuse.kernels.functions.division import floored_remainder
from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.ops.movement import HOST, Numbers, T, embedded, for_axis, items
from onnxfuse.kernels.ops.table import tensor_op
from onnxfuse.kernels.sizes import (
    HUGE,
    ONE,
    ZERO,
    Shape,
    all_of,
    any_of,
    choose,
    count,
    dense,
    equal,
    least,
    minus,
    most,
    over,
    plus,
    whole,
)
from onnxfuse.kernels.tensors import Tensor, each, joined

# Each goes lane by lane. More of them could cost more than computing the whole tensor.
MAX_FETCHES = 4


def _in_range(index: Value, size: Value) -> Value:
    """An index counted from the start. One that is out of range is an error, and stands for 0."""
    index = convert(index, I64)
    index = select(index < 0, index + size, index)
    outside = (index < 0) | (index >= size)
    return unless(outside, "an index is out of range", select(outside, 0, index))


def _along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Gather, for indices that are in range."""
    strides, after = dense(x.shape), x.rank - 1 - axis
    shape = x.resized(axis, *[ONE] * indices.rank)
    others = x.graph.index(shape, (*strides[:axis], *[ZERO] * indices.rank, *strides[axis + 1 :]))
    rows = indices.unsqueezed(range(indices.rank, indices.rank + after))
    rows = rows * x.graph.known(count(x.shape[axis + 1 :])) if after else rows
    return x.taken(rows + others)


@tensor_op("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    checked = each(_in_range, indices, x.graph.known(x.shape[axis]))
    if checked.op == "known" and checked.attr.size == 1:
        one = x.sliced(axis, checked.item, ONE)
        return one.squeezed([axis]).unsqueezed(range(axis, axis + indices.rank))
    return _along(x, axis, checked)


@tensor_op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    if indices.rank != x.rank:
        raise Unsupported("its operands differ in rank")
    for k, (own, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if k != axis:
            x.graph.require(own <= size, "its indices have size {}, and its data only {}", own, size)
    checked = each(_in_range, indices, x.graph.known(x.shape[axis]))

    def taken(source: Tensor) -> Tensor:
        strides = (ZERO,) * (x.rank - source.rank) + dense(source.shape)
        others = x.graph.index(indices.shape, (*strides[:axis], ZERO, *strides[axis + 1 :]))
        return source.taken(checked * x.graph.known(strides[axis]) + others)

    return _taken_early(x, taken, indices.shape)


def _taken_early(x: Tensor, taken: Callable[[Tensor], Tensor], shape: Shape) -> Tensor:
    """Elementwise ops run on just the elements that are taken, if all that they read is in memory anyway.

    Ops on integers do not, since an element that is not taken may still be an error.
    """
    cone = {x}
    for tensor in reversed(x.graph.tensors):
        if tensor in cone and tensor.op == "map" and tensor.dtype.is_floating_point():
            cone.update(operand for operand in tensor.operands if count(operand.shape) is not ONE)
    sources = {tensor for tensor in cone if tensor.op != "map" or not tensor.dtype.is_floating_point()}
    if not 0 < len(sources) <= MAX_FETCHES or any(tensor.op not in ("input", "reduce") for tensor in sources):
        return taken(x)
    new = {}
    for tensor in [tensor for tensor in x.graph.tensors if tensor in cone]:
        if tensor in sources:
            new[tensor] = taken(tensor)
        else:
            operands = [new.get(operand, operand) for operand in tensor.operands]
            new[tensor] = x.graph.add("map", tensor.dtype, shape, operands, tensor.attr)
    return new[x]


def _reflected(index: Value, size: Value) -> Value:
    period = most(size + size - 2, ONE)
    phase = floored_remainder(index, period)
    return select(phase < size, phase, period - phase)


_BORDERS = {
    "edge": lambda index, size: most(least(index, size - 1), ZERO),
    "reflect": _reflected,
    "wrap": lambda index, size: floored_remainder(index, most(size, ONE)),
}


@tensor_op("Pad", T, HOST, T, HOST, since=2)
def pad(
    x: Tensor,
    pads: Numbers,
    constant: Tensor | None = None,
    axes: Numbers | None = None,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    named, widths = items(range(x.rank) if axes is None else axes), items(pads)
    if mode != "constant" and mode not in _BORDERS:
        raise Unsupported("its mode is not known")
    fill = x.graph.number(value, x.dtype) if constant is None else constant.scalar()
    # The innermost axis comes first, so that the outer borders are long runs.
    for axis in reversed(range(x.rank)):
        before, after = (
            for_axis(x, axis, named, half, ZERO) for half in (widths[: len(named)], widths[len(named) :])
        )
        if before is after is ZERO:
            continue
        for width in before, after:
            x.graph.require(all_of([width > -HUGE, width < HUGE]), "a width of {} is too large", width)
        shape = x.graph.sized(x.resized(axis, plus(plus(before, x.shape[axis]), after)))
        borders, cut = (most(before, ZERO), most(after, ZERO)), most(-before, ZERO)
        if mode == "constant":
            left, right = (fill.expanded(x.resized(axis, width)) for width in borders)
            parts = [part for part in (left, x, right) if part.shape[axis] is not ZERO] or [x]
            x = joined(parts, axis, x.resized(axis, plus(plus(borders[0], x.shape[axis]), borders[1])))
            x = x if x.shape == shape else x.sliced(axis, cut, shape[axis])
            continue
        # Negative widths cut first, and the borders come from what is left.
        kept = minus(minus(shape[axis], borders[0]), borders[1])
        x.graph.require(any_of([kept > 0, equal(count(shape), 0)]), "it has nothing to pad with")
        places = x.graph.index((shape[axis],), (ONE,), -borders[0])
        x = _along(x, axis, each(_BORDERS[mode], places, x.graph.known(kept)) + x.graph.known(cut))
    return x


@tensor_op("Trilu", T, HOST, since=14)
def trilu(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise Unsupported("it needs two axes")
    diagonal = ZERO if k is None else most(least(k.item, whole(HUGE)), whole(-HUGE))
    above = x.graph.index(x.shape[-2:], (whole(-1), ONE), -diagonal)
    zero = x.graph.number(0, x.dtype)
    return each(lambda x, zero, above: select(above >= 0 if upper else above <= 0, x, zero), x, zero, above)


@tensor_op("Range", HOST, HOST, HOST, since=11)
def range_(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    graph, span, step = start.graph, limit.item - start.item, delta.item
    graph.require(~equal(step, 0), "its step is 0")
    if start.dtype.is_integer():
        span, step = (choose(delta.item < 0, -number, number) for number in (span, step))
        shape = graph.sized([choose(span > 0, over(span - 1, step) + 1, ZERO)])
        return each(lambda x: convert(x, start.dtype), graph.index(shape, (delta.item,), start.item))
    if start.dtype in HALVES and stash_type != F32:
        raise Unsupported("it does not count in float32")
    steps = convert(span, F64) / convert(step, F64)
    steps = clamp(select(steps > 0, steps, 0), 0, HUGE)
    down = convert(steps, I64)
    index = graph.index(graph.sized([choose(convert(down, F64) < steps, down + 1, down)]), (ONE,))
    return each(
        lambda k, start, delta: start + convert(k, start.dtype) * delta, index, start.scalar(), delta.scalar()
    )


@tensor_op("ConstantOfShape", HOST, since=9)
def constant_of_shape(shape: Tensor, value: Constant | None = None) -> Tensor:
    fill = shape.graph.number(0, F32) if value is None else embedded(shape.graph, value).scalar()
    return fill.expanded(shape.graph.sized(shape.items))
