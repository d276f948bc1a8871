"""Whole tensors with run-time shapes: the graph that ops are lowered to, before anything is scheduled.

`op` is one of:

    input    attr: a Buffer
    known    the host has its few elements; attr: an array of them
    index    the position of each element; attr: an offset and strides
    map      elementwise; attr: a Formula
    view     attr: for each axis of the operand, a Walk
    reshape  the same elements in the same order
    join     attr: the axis
    reduce   attr: the Fold and the axes, which stay with size 1
    take     operands: (source, positions); the element at each position of the source, counted in order

An op on known tensors gives a known tensor where it can, which is how shape arithmetic reaches the host.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnxfuse.errors import Unsupported
from onnxfuse.format.body import MAX_ITEMS, MAX_RANK, Array
from onnxfuse.kernels import sizes
from onnxfuse.kernels.dtypes import I64, in_registers
from onnxfuse.kernels.folds import Fold
from onnxfuse.kernels.functions.basic import convert
from onnxfuse.kernels.ir import Value, computed, const, make, substitute, walk, work
from onnxfuse.kernels.sizes import FALSE, HUGE, ONE, TRUE, ZERO, Shape, any_of, count, equal, whole

# What scalar.h spells for the host.
_ON_HOST = {"const", "size", "item", "broadcast", "product", "convert", "select", "trap", "quotient", "div"}
_ON_HOST |= {"add", "sub", "mul", "neg", "and", "or", "xor", "not", "less", "less_equal", "equal"}


@dataclass(frozen=True)
class Check:
    """A condition on sizes that a step needs. `message` has a {} for each of `sizes`."""

    step: int
    holds: Value
    message: str
    sizes: tuple[Value, ...]


class Formula(NamedTuple):
    compute: Callable[..., Value]
    work: int
    is_slow: bool  # whether it goes lane by lane
    step: int


class Walk(NamedTuple):
    """An operand's index is `start` plus `step` times the result's index along `axis`, if there is one."""

    axis: int | None
    start: Value = ZERO
    step: Value = ONE
    is_whole: bool = True


class Graph:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.checks: list[Check] = []
        self.step = 0
        self._required: set[Value] = {TRUE}
        self._met: dict[frozenset[Value], Value] = {}

    def add(
        self, op: str, dtype: DataType, shape: Shape, operands: Sequence[Tensor] = (), attr: Any = None
    ) -> Tensor:
        if len(shape) > MAX_RANK:
            raise Unsupported(f"it needs more than {MAX_RANK} axes")
        self.tensors.append(Tensor(self, op, dtype, shape, tuple(operands), attr))
        return self.tensors[-1]

    def require(self, holds: Value, message: str, *shown: Value) -> None:
        if holds is FALSE:
            raise Unsupported(message.format(*("?" if s.number is None else s.number for s in shown)))
        if holds not in self._required:
            self._required.add(holds)
            self.checks.append(Check(self.step, holds, message, shown))

    def sized(self, shape: Iterable[Value]) -> Shape:
        """A shape that an operand dictates, checked."""
        shape = tuple(shape)
        for size in shape:
            self.require(~sizes.is_negative(size), "a size of {} is negative", size)
        self.require(count([sizes.most(size, ONE) for size in shape]) < HUGE, "the result is too large")
        return shape

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        def meet(a: Value, b: Value) -> Value:
            met = sizes.sources(a) | sizes.sources(b)
            if met in (sizes.sources(a), sizes.sources(b)):
                return sizes.broadcast(a, b)
            if met not in self._met:
                fits = any_of([equal(a, b), equal(a, 1), equal(b, 1)])
                self.require(fits, "sizes {} and {} do not broadcast", a, b)
                self._met[met] = sizes.broadcast(a, b)
            return self._met[met]

        rank = max(map(len, shapes))
        padded = [(ONE,) * (rank - len(shape)) + shape for shape in shapes]
        return tuple(reduce(meet, column) for column in zip(*padded, strict=True))

    def known(self, items: Any, dtype: DataType = I64) -> Tensor:
        items = np.asarray(items, object)
        return self.add("known", dtype, tuple(map(whole, items.shape)), attr=items)

    def number(self, number: float, dtype: DataType) -> Tensor:
        return self.known(const(number, in_registers(dtype)), dtype)

    def index(self, shape: Shape, strides: Shape, offset: Value = ZERO) -> Tensor:
        fixed = _few(shape)
        if fixed is None:
            return self.add("index", I64, shape, attr=(offset, tuple(map(sizes.unless_unit, shape, strides))))
        places = (map(sizes.times, map(whole, place), strides) for place in np.ndindex(fixed))
        return self.known(_array([reduce(sizes.plus, terms, offset) for terms in places], fixed))

    def along(self, shape: Shape, axis: int) -> Tensor:
        """Each element's index along one axis, in a shape that broadcasts to `shape`."""
        rest = len(shape) - 1 - axis % len(shape)
        return self.index((shape[axis],) + (ONE,) * rest, (ONE,) + (ZERO,) * rest)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    graph: Graph
    op: str
    dtype: DataType
    shape: Shape
    operands: tuple[Tensor, ...]
    attr: Any

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def streamed(self) -> tuple[Tensor, ...]:
        """The operands that can be computed as their elements are needed. A take's source is in memory."""
        return self.operands[1:] if self.op == "take" else self.operands

    @property
    def items(self) -> list[Value]:
        """The elements, in order, as the host knows them. Integers are int64."""
        if self.op != "known":
            raise Unsupported("an operand that sets its shape is not known before the kernel runs")
        return [convert(item, I64) if self.dtype.is_integer() else item for item in self.attr.flat]

    @property
    def item(self) -> Value:
        if len(self.items) != 1:
            raise Unsupported("an operand that must be one number is not")
        return self.items[0]

    def axis(self, position: int, added: int = 0) -> int:
        """An attribute's axis, counted from the left among this tensor's axes and `added` more."""
        if not -self.rank - added <= position < self.rank + added:
            raise Unsupported(f"it has no axis {position}")
        return position % (self.rank + added)

    def axes(self, positions: Iterable[int], added: int = 0) -> list[int]:
        return sorted({self.axis(position, added) for position in positions})

    def resized(self, axis: int, *replacement: Value) -> Shape:
        return (*self.shape[:axis], *replacement, *self.shape[axis + 1 :])

    def __add__(self, other: Tensor) -> Tensor:
        return each(operator.add, self, other)

    def __sub__(self, other: Tensor) -> Tensor:
        return each(operator.sub, self, other)

    def __mul__(self, other: Tensor) -> Tensor:
        return each(operator.mul, self, other)

    def view(self, shape: Shape, walks: Sequence[Walk]) -> Tensor:
        fixed = _few(shape)
        if (
            self.op != "known"
            or fixed is None
            or any(v.op != "const" for w in walks for v in (w.start, w.step))
        ):
            return self.graph.add("view", self.dtype, shape, [self], tuple(walks))
        items = []
        for place in np.ndindex(fixed):
            at = [
                int(w.start.number) + (0 if w.axis is None else int(w.step.number) * place[w.axis])
                for w in walks
            ]
            items.append(self.attr[tuple(k * (n > 1) for k, n in zip(at, self.attr.shape, strict=True))])
        return self.graph.known(_array(items, fixed), self.dtype)

    def transposed(self, order: Sequence[int]) -> Tensor:
        """It goes before a reshape that leaves its axes alone: that may then be last, and free."""
        moved = self.rank - next((k for k, axis in enumerate(order) if axis != k), 0)
        if self.op == "reshape" and (source := self.operands[0]).shape[-moved:] == self.shape[-moved:]:
            earlier = [*range(source.rank - moved), *(k + source.rank - self.rank for k in order[-moved:])]
            return source.transposed(earlier).reshaped(tuple(self.shape[k] for k in order))
        return self.view(
            tuple(self.shape[k] for k in order), [Walk(order.index(k)) for k in range(self.rank)]
        )

    def expanded(self, shape: Shape) -> Tensor:
        """`shape` is one that this tensor broadcasts to."""
        return self.view(shape, [Walk(k) for k in range(len(shape) - self.rank, len(shape))])

    def sliced(self, axis: int, start: Value, length: Value, step: Value = ONE) -> Tensor:
        walks = [Walk(k, start, step, False) if k == axis else Walk(k) for k in range(self.rank)]
        return self.view(self.resized(axis, length), walks)

    def unsqueezed(self, axes: Sequence[int]) -> Tensor:
        kept = [k for k in range(self.rank + len(axes)) if k not in axes]
        shape = [self.shape[kept.index(k)] if k in kept else ONE for k in range(self.rank + len(axes))]
        return self.view(tuple(shape), list(map(Walk, kept)))

    def squeezed(self, axes: Sequence[int]) -> Tensor:
        """These axes are known to have size 1. Totals lie in memory, where a reshape is free."""
        kept = [k for k in range(self.rank) if k not in axes]
        shape = tuple(self.shape[k] for k in kept)
        if self.op == "reduce":
            return self.reshaped(shape)
        return self.view(shape, [Walk(kept.index(k) if k in kept else None) for k in range(self.rank)])

    def scalar(self) -> Tensor:
        for size in self.shape:
            self.graph.require(
                equal(size, 1), "an operand that must be one number has an axis of size {}", size
            )
        return self.squeezed(range(self.rank)) if self.rank else self

    def per_channel(self, rank: int) -> Tensor:
        """Lined up so that its first axis is the second of `rank`."""
        if rank <= self.rank:
            raise Unsupported("its input has no channel axis")
        return self.unsqueezed(range(self.rank, rank - 1))

    def reshaped(self, shape: Shape) -> Tensor:
        """`shape` is known to have as many elements."""
        fixed = _few(shape)
        if self.op == "known" and fixed is not None:
            return self.graph.known(self.attr.reshape(fixed), self.dtype)
        return self.graph.add("reshape", self.dtype, shape, [self])

    def reduced(self, fold: Fold, axes: Sequence[int]) -> Tensor:
        if not axes:
            return self
        if self.op == "known" and self.attr.size and self.dtype == I64:
            combine = np.frompyfunc(fold.combine, 2, 1)
            items = reduce(lambda a, axis: combine.reduce(a, axis, keepdims=True), axes, self.attr)
            return self.graph.known(items)
        shape = tuple(ONE if k in axes else size for k, size in enumerate(self.shape))
        # Different ops may need one total, as Softmax and LogSoftmax do a peak.
        attr = fold, tuple(axes)
        same = (x for x in self.graph.tensors if x.op == "reduce" and (*x.operands, x.attr) == (self, attr))
        return next(same, None) or self.graph.add("reduce", self.dtype, shape, [self], attr)

    def taken(self, positions: Tensor) -> Tensor:
        if self.op == positions.op == "known" and all(item.op == "const" for item in positions.items):
            items = [self.attr.flat[int(item.number)] for item in positions.items]
            return self.graph.known(_array(items, positions.attr.shape), self.dtype)
        return self.graph.add("take", self.dtype, positions.shape, [self, positions])


def each(compute: Callable[..., Value], *operands: Tensor, dtype: DataType | None = None) -> Tensor:
    """The function of each element, with broadcasting. Without `dtype`, halves stay halves."""
    graph = operands[0].graph
    shape = graph.broadcast([operand.shape for operand in operands])
    trial = compute(*map(stand_in, operands, range(len(operands))))
    alike = (operand.dtype for operand in operands if in_registers(operand.dtype) == trial.dtype)
    dtype = dtype or next(alike, trial.dtype)
    if all(operand.op == "known" for operand in operands) and (fixed := _few(shape)) is not None:
        items = [compute(*args) for args in np.broadcast(*(operand.attr for operand in operands))]
        if all(value.op in _ON_HOST for value in walk(items)):
            return graph.known(_array([_checked(graph, item) for item in items], fixed), dtype)
    values = computed([trial])
    is_slow = any(
        v.op in ("libm", "integer_power") or (v.op == "quotient" and v.args[1].op != "const") for v in values
    )
    return graph.add("map", dtype, shape, operands, Formula(compute, work(values), is_slow, graph.step))


def stand_in(tensor: Tensor, position: int) -> Value:
    """As much of a tensor's element as is known before it is scheduled."""
    if tensor.op == "known" and tensor.attr.size == 1 and tensor.attr.item().op == "const":
        return tensor.attr.item()  # type: ignore[no-any-return]
    return make("param", in_registers(tensor.dtype), (), position)


def joined(parts: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
    first = parts[0]
    if all(part.op == "known" for part in parts) and (fixed := _few(shape)) is not None:
        filled = [part.attr for part in parts if part.attr.size] or [_array([], fixed)]
        return first.graph.known(np.concatenate(filled, axis), first.dtype)
    return first.graph.add("join", first.dtype, shape, parts, axis)


def _checked(graph: Graph, item: Value) -> Value:
    """On the host, a trap is one more check."""
    while traps := [value for value in walk([item]) if value.op == "trap"]:
        condition, value = traps[0].args
        graph.require(~condition, traps[0].attr)
        item = substitute([item], {traps[0]: value})[item]
    return item


def _few(shape: Shape) -> tuple[int, ...] | None:
    """The shape, if it is fixed and small enough for the host."""
    if any(size.op != "const" for size in shape):
        return None
    fixed = tuple(int(size.number) for size in shape)
    return fixed if math.prod(max(size, 1) for size in fixed) <= MAX_ITEMS else None


def _array(items: Sequence[Value], shape: tuple[int, ...]) -> Array:
    return np.array(items, object).reshape(shape)
