"""A body's ONNX steps as IR: for each output, its sizes and the value of one element."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

from onnx_ir import DataType

from onnxfuse.errors import Unsupported
from onnxfuse.format.body import MAX_INPUTS, MAX_NODES, MAX_RANK, Body, Scalar, Step
from onnxfuse.kernels import ops
from onnxfuse.kernels.dtypes import I64, SUPPORTED, in_memory, in_registers
from onnxfuse.kernels.functions.basic import equal
from onnxfuse.kernels.functions.casts import decode, rounded
from onnxfuse.kernels.ir import Buffer, Value, axes, axis, const, load, make, substitute, walk
from onnxfuse.kernels.ops.table import Role, Typed

ONE = const(1, I64)
_signature = cache(inspect.signature)


@dataclass(frozen=True)
class Tensor:
    dtype: DataType
    shape: tuple[Value, ...]
    element: Value


@dataclass(frozen=True)
class Check:
    """A condition on sizes that a step needs. `message` has a {} for each of `sizes`."""

    step: int
    holds: Value
    message: str
    sizes: tuple[Value, ...]


@dataclass(frozen=True)
class Lowered:
    inputs: tuple[Buffer, ...]
    outputs: tuple[Tensor, ...]
    checks: tuple[Check, ...]


def lower(body: Body) -> Lowered:
    """Raises Unsupported, with the reason, if the body cannot be a kernel."""
    _check_limits(body)
    inputs = tuple(
        Buffer(f"x{number}", kind.dtype, tuple(make("size", I64, (), (number, k)) for k in range(kind.rank)))
        for number, kind in enumerate(body.inputs)
    )
    tensors = [Tensor(x.dtype, x.shape, decode(load(x, axes(len(x.shape))), x.dtype)) for x in inputs]
    tensors += map(_embedded, body.scalars)
    shapes = _Shapes()
    for number, step in enumerate(body.steps):
        operands = [None if operand is None else tensors[operand] for operand in step.operands]
        tensors += _apply(step, number, operands, shapes)
    return Lowered(inputs, tuple(tensors[number] for number in body.outputs), tuple(shapes.checks))


def broadcast(a: Value, b: Value) -> Value:
    """The size that two sizes broadcast to, if they fit."""
    if sources(b) <= sources(a):
        return a
    return b if sources(a) <= sources(b) else make("broadcast", I64, (a, b))


def sources(size: Value) -> frozenset[Value]:
    """The inputs' sizes that a size is the broadcast of."""
    return frozenset(value for value in walk([size]) if value.op == "size")


def _check_limits(body: Body) -> None:
    if len(body.steps) > MAX_NODES or len(body.inputs) > MAX_INPUTS:
        raise Unsupported(f"a kernel holds at most {MAX_NODES} nodes and {MAX_INPUTS} inputs")
    for dtype, rank in [(x.dtype, x.rank) for x in body.inputs] + [(x.dtype, x.rank) for x in body.scalars]:
        if dtype not in SUPPORTED:
            raise Unsupported(f"type {dtype.name.lower()} is not supported")
        if rank > MAX_RANK:
            raise Unsupported(f"an operand has more than {MAX_RANK} axes")


def _embedded(scalar: Scalar) -> Tensor:
    stored = make("const", in_memory(scalar.dtype), (), scalar.data)
    return Tensor(scalar.dtype, (ONE,) * scalar.rank, decode(stored, scalar.dtype))


class _Shapes:
    """ONNX's broadcasting on run-time sizes, with the checks that it needs."""

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self._met: dict[frozenset[Value], Value] = {}

    def join(self, step: int, shapes: Sequence[tuple[Value, ...]]) -> tuple[Value, ...]:
        def meet(a: Value, b: Value) -> Value:
            size = broadcast(a, b)
            if size not in (a, b) and sources(size) not in self._met:
                self._met[sources(size)] = size
                fits = equal(a, b) | equal(a, 1) | equal(b, 1)
                self.checks.append(Check(step, fits, "sizes {} and {} do not broadcast", (a, b)))
            return self._met.get(sources(size), size)

        rank = max(map(len, shapes))
        padded = [(ONE,) * (rank - len(shape)) + shape for shape in shapes]
        return tuple(reduce(meet, sizes) for sizes in zip(*padded, strict=True))

    def require_scalar(self, step: int, shape: tuple[Value, ...]) -> None:
        message = "an operand that must be one number has an axis of size {}"
        self.checks += [Check(step, equal(size, 1), message, (size,)) for size in shape if size is not ONE]


def _apply(step: Step, number: int, operands: Sequence[Tensor | None], shapes: _Shapes) -> list[Tensor]:
    op = ops.lookup(step)
    given = [operand for operand in operands if operand]
    arguments: list[Any] = []
    shaping = []
    for position, operand in enumerate(operands):
        role = op.role(position)
        if operand is None or role is Role.TYPE_ONLY:
            arguments.append(operand and operand.dtype)
            continue
        if role is Role.PER_CHANNEL:
            operand = _from_second_axis(operand, len(given[0].shape))
        if role is Role.SCALAR:
            shapes.require_scalar(number, operand.shape)
        else:
            shaping.append(operand.shape)
        typed = Typed(rounded(operand.element, operand.dtype), operand.dtype)
        arguments.append(typed if role is Role.TYPED else operand.element)

    try:
        _signature(op.formula).bind(*arguments, **dict(step.attributes))
    except TypeError as error:
        raise Unsupported(f"its inputs or attributes are not as expected ({error})") from None
    returned = op.formula(*arguments, **dict(step.attributes))
    results = returned if isinstance(returned, list) else [returned]
    if len(results) < len(step.results):
        raise Unsupported("it has outputs that are only defined in training")
    shape = shapes.join(number, shaping)
    typed_results = [_typed(result, given) for result in results[: len(step.results)]]
    return [Tensor(dtype, shape, _blame(value, number)) for value, dtype in typed_results]


def _from_second_axis(operand: Tensor, rank: int) -> Tensor:
    shift = rank - 1 - len(operand.shape)
    if shift < 0:
        raise Unsupported("its input has no channel axis")
    index_map = {index: axis(index.attr - shift) for index in axes(len(operand.shape))}
    element = substitute([operand.element], index_map)[operand.element]
    return Tensor(operand.dtype, operand.shape + (ONE,) * shift, element)


def _typed(result: Value | Typed, operands: Sequence[Tensor]) -> Typed:
    """A result has the type of the first operand that is computed as it is: halves stay halves."""
    if isinstance(result, Typed):
        return result
    alike = (operand.dtype for operand in operands if in_registers(operand.dtype) == result.dtype)
    return Typed(result, next(alike, result.dtype))


def _blame(value: Value, step: int) -> Value:
    """Give the traps that an op has just set the number of its step."""
    fresh = [v for v in walk([value]) if v.op == "trap" and isinstance(v.attr, str)]
    numbered = {trap: make("trap", trap.dtype, trap.args, (step, trap.attr)) for trap in fresh}
    return substitute([value], numbered)[value] if numbered else value
