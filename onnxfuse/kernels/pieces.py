"""A tensor as the value of one element, for each of a few boxes.

Index maps rewrite the loads in that value.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxfuse.kernels.ir import Value, loads, substitute
from onnxfuse.kernels.sizes import (
    HUGE,
    ONE,
    ZERO,
    Shape,
    choose,
    least,
    load,
    minus,
    most,
    plus,
    strides_of,
    times,
    unless_unit,
    whole,
)
from onnxfuse.kernels.tensors import Walk

_END = whole(HUGE)


@dataclass(frozen=True)
class Piece:
    """`cuts` has a first index and an end for each axis, counted from the right, that it covers only part of.

    Along an axis of size 1 no load moves, and a cut that reaches the end has none. So a piece broadcasts as
    it is.
    """

    element: Value
    cuts: Mapping[int, tuple[Value, Value]] = field(default_factory=dict)

    def reloaded(self, change: Callable[[Value], Value]) -> Value:
        return substitute([self.element], {x: change(x) for x in loads([self.element])})[self.element]

    def box(self, shape: Shape) -> tuple[Shape, Shape]:
        """Its first index and its size along each axis."""
        starts, sizes = [ZERO] * len(shape), list(shape)
        for axis, (start, end) in self.cuts.items():
            starts[axis], sizes[axis] = start, most(minus(least(end, shape[axis]), start), ZERO)
        return tuple(starts), tuple(sizes)


def combined(compute: Callable[..., Value], operands: Sequence[Sequence[Piece]]) -> list[Piece]:
    pieces = []
    for parts in itertools.product(*operands):
        cuts: dict[int, tuple[Value, Value]] = {}
        for axis, (start, end) in (cut for part in parts for cut in part.cuts.items()):
            cuts[axis] = (
                (most(start, cuts[axis][0]), least(end, cuts[axis][1])) if axis in cuts else (start, end)
            )
        if not any(start is end for start, end in cuts.values()):
            pieces.append(Piece(compute(*(part.element for part in parts)), cuts))
    return pieces


def can_view(pieces: Sequence[Piece], walks: Sequence[Walk]) -> bool:
    cut = [walks[axis] for piece in pieces for axis in piece.cuts]
    return all(walk.axis is not None and walk.step is ONE for walk in cut)


def viewed(piece: Piece, walks: Sequence[Walk], shape: Shape) -> Piece:
    def moved(access: Value) -> Value:
        offset, strides = access.args[0], [ZERO] * len(shape)
        for walk, stride in zip(walks, strides_of(access, len(walks)), strict=True):
            offset = plus(offset, times(stride, walk.start))
            if walk.axis is not None:
                step = times(stride, walk.step)
                strides[walk.axis] = step if walk.is_whole else unless_unit(shape[walk.axis], step)
        return load(access.attr, offset, strides)

    cuts = {}
    for axis, (start, end) in piece.cuts.items():
        new, shift = walks[axis].axis or 0, walks[axis].start
        cut = most(minus(start, shift), ZERO), minus(end, shift)
        cuts[new - len(shape)] = (start, end) if walks[axis].is_whole else _open_ended(*cut, shape[new])
    return Piece(piece.reloaded(moved), cuts)


def shifted(access: Value, starts: Shape) -> Value:
    """The load whose first element is at these indices."""
    offset = access.args[0]
    for start, stride in zip(starts, strides_of(access, len(starts)), strict=True):
        offset = plus(offset, times(start, stride))
    return load(access.attr, offset, access.args[1:])


def placed(piece: Piece, axis: int, start: Value, length: Value, shape: Shape) -> Piece:
    """A piece of a part of a join, as a piece of the whole."""
    back = tuple(minus(ZERO, start) if k == axis else ZERO for k in range(len(shape)))
    first, end = piece.cuts.get(axis - len(shape), (ZERO, length))
    cut = _open_ended(
        plus(first, start), plus(end if end is length else least(end, length), start), shape[axis]
    )
    return Piece(piece.reloaded(lambda x: shifted(x, back)), {**piece.cuts, axis - len(shape): cut})


def _open_ended(start: Value, end: Value, size: Value) -> tuple[Value, Value]:
    return start if start is ZERO else choose(start < size, start, _END), choose(end < size, end, _END)
