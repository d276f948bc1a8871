"""A graph of tensors as stages, each of which computes one value over one box, to store or reduce it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse.kernels import pieces as boxes
from onnxfuse.kernels.dtypes import HALVES, I64, SIGNED, in_memory, in_registers, width
from onnxfuse.kernels.example import Example
from onnxfuse.kernels.folds import Fold
from onnxfuse.kernels.functions.basic import bitcast, convert, equal, select
from onnxfuse.kernels.functions.casts import cast, decode, encode
from onnxfuse.kernels.ir import Buffer, Value, computed, const, loads, make, substitute
from onnxfuse.kernels.pieces import Piece
from onnxfuse.kernels.placement import Placement
from onnxfuse.kernels.reshaping import Reshaper
from onnxfuse.kernels.sizes import FALSE, ONE, ZERO, Shape, all_of, choose, count, dense, load, plus
from onnxfuse.kernels.sizes import equal as same_size
from onnxfuse.kernels.tensors import Tensor

# Each piece is a copy of all the code that follows it, and each view of a value a copy of all before it.
MAX_PIECES = 9
MAX_LOADS = 36
# Each load that moves to another shape costs the host a little on every run.
MAX_MOVED = 6


@dataclass(frozen=True)
class Stage:
    """`target` says where the value goes, as a load would.

    A fold's has no stride along its `reduced` axes.
    """

    shape: Shape
    target: Value
    value: Value
    fold: Fold | None = None
    reduced: tuple[int, ...] = ()

    @cached_property
    def values(self) -> list[Value]:
        return computed([self.value])

    @cached_property
    def loads(self) -> list[Value]:
        return loads([self.value])

    @cached_property
    def reads(self) -> set[Buffer]:
        return {value.attr for value in self.values if value.op in ("load", "fetch") and value.attr}


class _Form(NamedTuple):
    """`space` is the shape that the pieces are in: the tensor's own, or one from before a reshape."""

    space: Shape
    pieces: list[Piece]


def stages(placement: Placement, outputs: Sequence[tuple[Tensor, Buffer]], example: Example) -> list[Stage]:
    """Each comes after those whose results it reads."""
    builder = _Builder(placement, example)
    for tensor in placement.tensors:
        for output, buffer in outputs:
            if _written(output) is tensor:
                builder.write(tensor, buffer)
        if tensor in placement.kept:
            builder.keep(tensor)
        elif tensor.op == "reduce" or tensor in placement.stored:
            builder.in_memory(tensor)
    return builder.stages


def _written(output: Tensor) -> Tensor:
    """An output that only reshapes some totals takes them directly."""
    return output.operands[0] if output.op == "reshape" and output.operands[0].op == "reduce" else output


def _whole(buffer: Buffer, shape: Shape) -> _Form:
    return _Form(shape, [Piece(decode(load(buffer, ZERO, dense(shape)), buffer.dtype))])


def from_host(value: Value) -> Value:
    """A value that the host computes, as an element."""
    if value.op == "const":
        return value
    if value.dtype.is_floating_point():
        bits = SIGNED[width(value.dtype)]
        return bitcast(convert(load(None, convert(bitcast(value, bits), I64), ()), bits), value.dtype)
    return cast(load(None, cast(value, I64), ()), value.dtype)


class _Builder:
    def __init__(self, placement: Placement, example: Example) -> None:
        self.stages: list[Stage] = []
        self._placement, self._example = placement, example
        self._buffers = {tensor: tensor.attr for tensor in placement.tensors if tensor.op == "input"}
        self._loaded = {
            *self._buffers,
            *placement.stored,
            *(t for t in placement.tensors if t.op == "reduce"),
        }
        self._forms: dict[tuple[Tensor, int], _Form] = {}
        self._reshaper = Reshaper(example, self._copy)
        self._scratch = 0

    def write(self, tensor: Tensor, buffer: Buffer, form: _Form | None = None) -> None:
        level = self._placement.level[tensor]
        if tensor.op == "reduce" and tensor not in self._buffers:
            source = tensor.operands[0]
            (piece,) = self._settled(source, level - 1, single=True)
            self.stages.append(
                Stage(source.shape, load(buffer, ZERO, dense(tensor.shape)), piece.element, *tensor.attr)
            )
        else:
            space, pieces = form or self._form(tensor, level)
            for piece in pieces:
                starts, sizes = piece.box(space)
                value = piece.reloaded(partial(boxes.shifted, starts=starts))
                target = boxes.shifted(load(buffer, ZERO, dense(space)), starts)
                self.stages.append(Stage(sizes, target, encode(value, buffer.dtype)))
        # A half is not rounded until it leaves the group, so it cannot be read back.
        if buffer.dtype not in HALVES:
            self._buffers.setdefault(tensor, buffer)

    def keep(self, tensor: Tensor) -> None:
        """Stores it in its own shape, in which a reduction's loop computes it too."""
        form = _Form(tensor.shape, self._settled(tensor, self._placement.level[tensor]))
        if tensor not in self._buffers:
            self.write(tensor, self._new_buffer(in_registers(tensor.dtype), tensor.shape), form)

    def in_memory(self, tensor: Tensor) -> Buffer:
        while tensor.op == "reshape" and tensor not in self._buffers:
            tensor = tensor.operands[0]
        if tensor not in self._buffers:
            self.write(tensor, self._new_buffer(in_registers(tensor.dtype), tensor.shape))
        return self._buffers[tensor]  # type: ignore[no-any-return]

    def _new_buffer(self, dtype: DataType, shape: Shape, alias: tuple[Value, Buffer] | None = None) -> Buffer:
        self._scratch += 1
        return Buffer(f"t{self._scratch - 1}", dtype, shape, alias)

    def _is_loaded(self, tensor: Tensor, level: int) -> bool:
        later = tensor in self._placement.kept and level > self._placement.level[tensor]
        return tensor in self._buffers and (tensor in self._loaded or later)

    def _form(self, root: Tensor, level: int) -> _Form:
        """As a loop at this level gets it."""
        stack = [root]
        while stack:
            tensor = stack[-1]
            if self._is_loaded(tensor, level):
                self._forms[stack.pop(), level] = _whole(self._buffers[tensor], tensor.shape)
            elif (tensor, level) in self._forms:
                stack.pop()
            elif missing := [x for x in tensor.streamed if (x, level) not in self._forms]:
                stack += missing
            else:
                self._forms[stack.pop(), level] = getattr(self, f"_{tensor.op}")(tensor, level)
        return self._forms[root, level]

    def _spill(self, tensor: Tensor, space: Shape | None = None) -> list[Piece]:
        buffer = self._buffers[tensor] = self.in_memory(tensor)
        self._loaded.add(tensor)
        return _whole(buffer, tensor.shape if space is None else space).pieces

    def _settled(self, tensor: Tensor, level: int, single: bool = False) -> list[Piece]:
        """Its pieces in its own shape."""
        space, pieces = self._form(tensor, level)
        if any(piece.cuts for piece in pieces) and (single or space != tensor.shape):
            return self._spill(tensor)
        if space == tensor.shape:
            return pieces
        if not self._can_move(pieces[0], space, tensor.shape):
            return self._spill(tensor)
        return [self._moved(pieces[0], space, tensor.shape)]

    def _can_move(self, piece: Piece, old: Shape, new: Shape) -> bool:
        return not piece.cuts and all(self._reshaper.can_move(x, old, new) for x in loads([piece.element]))

    def _moved(self, piece: Piece, old: Shape, new: Shape) -> Piece:
        return Piece(piece.reloaded(partial(self._reshaper.moved, old=old, new=new)))

    def _copy(self, access: Value, shape: Shape, unless: Value) -> Buffer:
        copy = self._new_buffer(access.attr.dtype, shape, None if unless is FALSE else (unless, access.attr))
        box = (choose(unless, ZERO, shape[0]), *shape[1:])
        self.stages.append(Stage(box, load(copy, ZERO, dense(shape)), access))
        return copy

    def _before_reshape(
        self, tensor: Tensor, forms: dict[Tensor, _Form], level: int
    ) -> tuple[Shape, dict[Tensor, list[Piece]]] | None:
        """A map's operands in the earlier shape of one that would have to be stored, as after a Transpose.

        That holds only while the others do not make it larger. Otherwise it is copied after all.
        """
        stuck = [
            x
            for x, (space, pieces) in forms.items()
            if space != x.shape and not self._can_move(pieces[0], space, x.shape)
        ]
        if len(stuck) != 1:
            return None
        leader = stuck[0]
        old, (piece, *rest) = forms[leader]
        if rest or piece.cuts or not leader.rank == tensor.rank <= len(old):
            return None
        same = all_of(map(same_size, leader.shape, tensor.shape))
        if not self._example[same] or any(x.attr is None and x.args[1:] for x in loads([piece.element])):
            return None
        padded = (ONE,) * (len(old) - tensor.rank) + tensor.shape
        space = tuple(choose(same, a, b) for a, b in zip(old, padded, strict=True))
        others = {x: self._settled(x, level) for x in forms if x is not leader}
        if len(loads([piece.element, *(own[0].element for own in others.values())])) > MAX_MOVED:
            return None
        if not all(len(own) == 1 and self._can_move(own[0], tensor.shape, space) for own in others.values()):
            return None
        kept = piece.reloaded(partial(self._reshaper.kept, old=old, new=leader.shape, condition=same))
        moved = {x: [self._moved(own[0], tensor.shape, space)] for x, own in others.items()}
        return space, {leader: [Piece(kept)], **moved}

    # One method for each kind of tensor that is not in memory.

    def _known(self, tensor: Tensor, level: int) -> _Form:
        element, *others = map(from_host, list(tensor.attr.flat) or [const(0, in_registers(tensor.dtype))])
        if any(other is not element for other in others):
            for position, other in enumerate(others, 1):
                element = select(equal(load(None, ZERO, dense(tensor.shape)), position), other, element)
        return _Form(tensor.shape, [Piece(element)])

    def _index(self, tensor: Tensor, level: int) -> _Form:
        return _Form(tensor.shape, [Piece(load(None, *tensor.attr))])

    def _reshape(self, tensor: Tensor, level: int) -> _Form:
        return self._form(tensor.operands[0], level)

    def _map(self, tensor: Tensor, level: int) -> _Form:
        def compute(*elements: Value) -> Value:
            value: Value = tensor.attr.compute(*elements)
            fresh = [v for v in computed([value]) if v.op == "trap" and isinstance(v.attr, str)]
            named = {v: make("trap", v.dtype, v.args, (tensor.attr.step, v.attr)) for v in fresh}
            return substitute([value], named)[value] if named else value

        # What meets only single numbers can stay in the shape that it had before a reshape.
        operands = list(dict.fromkeys(tensor.operands))
        forms = {x: self._form(x, level) for x in operands}
        shaped = [x for x in operands if any(size is not ONE for size in x.shape) or forms[x].pieces[0].cuts]
        spaces = {forms[x].space for x in shaped}
        lazy = shaped if len(spaces) == 1 and all(x.shape == tensor.shape for x in shaped) else []
        if not lazy and (earlier := self._before_reshape(tensor, forms, level)):
            return _Form(earlier[0], boxes.combined(compute, [earlier[1][x] for x in tensor.operands]))
        parts = {x: forms[x].pieces if x in lazy else self._settled(x, level) for x in operands}
        space = spaces.pop() if lazy else tensor.shape

        def weight(x: Tensor) -> int:
            return max(len(loads([piece.element])) for piece in parts[x])

        while math.prod(map(len, parts.values())) > MAX_PIECES or sum(map(weight, operands)) > MAX_LOADS:
            heaviest = max(operands, key=lambda x: (len(parts[x]), weight(x)))
            if (len(parts[heaviest]), weight(heaviest)) == (1, 1):
                break
            parts[heaviest] = self._spill(heaviest, space if heaviest in lazy else None)

        def by_operand(*elements: Value) -> Value:
            return compute(*(elements[operands.index(x)] for x in tensor.operands))

        return _Form(space, boxes.combined(by_operand, list(parts.values())))

    def _view(self, tensor: Tensor, level: int) -> _Form:
        (source,) = tensor.operands
        pieces = self._settled(source, level)
        if not boxes.can_view(pieces, tensor.attr):
            pieces = self._spill(source)
        return _Form(tensor.shape, [boxes.viewed(piece, tensor.attr, tensor.shape) for piece in pieces])

    def _join(self, tensor: Tensor, level: int) -> _Form:
        pieces, start = [], ZERO
        for part in tensor.operands:
            own, length = self._settled(part, level), part.shape[tensor.attr]
            own = self._spill(part) if len(own) > MAX_PIECES else own
            pieces += [boxes.placed(piece, tensor.attr, start, length, tensor.shape) for piece in own]
            start = plus(start, length)
        return _Form(tensor.shape, pieces)

    def _take(self, tensor: Tensor, level: int) -> _Form:
        source, positions = tensor.operands
        buffer = self.in_memory(source)
        bounds = from_host(make("address", I64, (), buffer)), from_host(count(source.shape))

        def fetch(position: Value) -> Value:
            return decode(make("fetch", in_memory(buffer.dtype), (*bounds, position), buffer), buffer.dtype)

        return _Form(tensor.shape, boxes.combined(fetch, [self._settled(positions, level)]))
