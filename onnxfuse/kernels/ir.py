"""The kernel IR: one immutable node type for elements, indices and sizes.

Equal values are one object, so common subexpressions merge as they are built. Besides the primitives,
`op` is one of:

    const      attr: its bytes
    size       attr: (input number, axis) of a run-time size
    item       attr: (input number, position) of an element that the host reads
    address    attr: a Buffer
    broadcast  the size that two sizes broadcast to
    product    of two sizes; it saturates, so that no check is passed by an overflow
    restride   args: old sizes, old strides, new sizes; attr: (old rank, the new axis whose stride it is,
               or -1 for whether there are such strides)
    load       attr: a Buffer; args: an offset, and a stride for each of the last axes, which make every
               index map. Without a Buffer, the value is the position itself: an index, or a host's number
    fetch      args: (address, count, position), all of them element values; attr: the Buffer
    param      attr: position among a routine's parameters
    call       attr: a Routine
    rare       args: (condition, usual, *operands); attr: the Routine that serves where the condition holds
    trap       args: (condition, value); attr: (step, the error to report if the condition holds anywhere)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx_ir import DataType

from onnxfuse.errors import Unsupported
from onnxfuse.kernels.dtypes import BOOL, SHORT_NAMES, width
from onnxfuse.kernels.primitives import PRIMITIVES, WIDE_CAST


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    op: str
    dtype: DataType
    args: tuple[Value, ...]
    attr: Any

    @cached_property
    def number(self) -> Any:
        """A constant's value as a NumPy scalar; None for anything else."""
        return np.frombuffer(self.attr, self.dtype.numpy())[0] if self.op == "const" else None

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known while a kernel is built; use select()")

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __lshift__(self, other: Operand) -> Value:
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return apply("shr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other, dtype=BOOL)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other, dtype=BOOL)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self, dtype=BOOL)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self, dtype=BOOL)


type Operand = Value | float


@dataclass(frozen=True)
class Buffer:
    """Memory that a kernel reads or writes. `dtype` is ONNX's type; `shape` holds size values.

    Where the condition in `alias` holds, the buffer is that other one and has no memory of its own.
    """

    name: str
    dtype: DataType
    shape: tuple[Value, ...]
    alias: tuple[Value, Buffer] | None = None


@dataclass(frozen=True)
class Routine:
    """A function of elements that stays one value in the IR and becomes one function in the source."""

    define: Callable[..., Value]

    def __call__(self, *args: Value) -> Value:
        if all(arg.op == "const" for arg in args):
            return self.define(*args)
        return make("call", self.traced(args).dtype, args, self)

    @property
    def stem(self) -> str:
        return self.define.__name__.strip("_")

    def name(self, args: Iterable[Value]) -> str:
        return "_".join([self.stem, *dict.fromkeys(SHORT_NAMES[arg.dtype] for arg in args)])

    def traced(self, args: Iterable[Value]) -> Value:
        """The result in terms of `param` values of the arguments' types."""
        return _trace(self.define, tuple(arg.dtype for arg in args))


@cache
def _trace(define: Callable[..., Value], dtypes: tuple[DataType, ...]) -> Value:
    return define(*(make("param", dtype, (), position) for position, dtype in enumerate(dtypes)))


_interned: WeakValueDictionary[Hashable, Value] = WeakValueDictionary()


def make(op: str, dtype: DataType, args: tuple[Value, ...] = (), attr: Hashable = None) -> Value:
    """The one value with these parts. A primitive of constants is folded by its NumPy reference."""
    if op in PRIMITIVES and all(arg.op == "const" for arg in args):
        return const(PRIMITIVES[op].evaluate([arg.number for arg in args], dtype, attr), dtype)
    return _interned.setdefault((op, dtype, args, attr), Value(op, dtype, args, attr))


def const(number: Any, dtype: DataType) -> Value:
    with np.errstate(all="ignore"):
        return make("const", dtype, (), np.asarray(number).astype(dtype.numpy()).tobytes())


def alike(*operands: Operand) -> tuple[Value, ...]:
    """The operands as values of one type: plain numbers take the type of the others."""
    dtype, *others = {operand.dtype for operand in operands if isinstance(operand, Value)}
    if others:
        raise Unsupported("its operands differ in type")
    return tuple(operand if isinstance(operand, Value) else const(operand, dtype) for operand in operands)


def apply(primitive: str, *operands: Operand, dtype: DataType | None = None, attr: Hashable = None) -> Value:
    args = alike(*operands)
    return make(primitive, dtype or args[0].dtype, args, attr)


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """Each value under `roots`, once, after its arguments. The walk does not go below where `stop` holds."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded or stop(value):
            done[value] = None
        elif value not in done:
            stack.append((value, True))
            stack.extend((arg, False) for arg in reversed(value.args))
    return list(done)


def computed(roots: Iterable[Value]) -> list[Value]:
    """The element values under `roots`, in an order to compute them in. A load's arguments are the host's."""
    return walk(roots, lambda value: value.op == "load")


def loads(roots: Iterable[Value]) -> list[Value]:
    return [value for value in computed(roots) if value.op == "load"]


def substitute(roots: Iterable[Value], replacements: Mapping[Value, Value]) -> dict[Value, Value]:
    """What each value under `roots` becomes."""
    new = dict(replacements)
    for value in walk(roots, lambda value: value in replacements or value.op == "load"):
        if value.op == "load":
            new.setdefault(value, value)
        elif value not in new:
            new[value] = make(value.op, value.dtype, tuple(new[arg] for arg in value.args), value.attr)
    return new


def work(values: Iterable[Value]) -> int:
    """The cost of computing these values, in float32 additions."""
    total = 0
    for value in values:
        if value.op == "call":
            total += work(walk([value.attr.traced(value.args)]))
        elif value.op == "convert" and _is_wide_cast(value.dtype, value.args[0].dtype):
            total += WIDE_CAST
        elif value.op in PRIMITIVES:
            total += PRIMITIVES[value.op].work * (2 if width(value.dtype) == 8 else 1)
    return total


def _is_wide_cast(*dtypes: DataType) -> bool:
    has_float = any(dtype.is_floating_point() for dtype in dtypes)
    return has_float and any(dtype.is_integer() and width(dtype) == 8 for dtype in dtypes)


def with_routines(values: Iterable[Value]) -> list[Value]:
    """The values, each after those of the routine that it calls."""
    found: dict[Value, None] = {}
    for value in values:
        if called := callee(value):
            found.update(dict.fromkeys(with_routines(walk([called[0].traced(called[1])]))))
        found[value] = None
    return list(found)


def callee(value: Value) -> tuple[Routine, tuple[Value, ...]] | None:
    """The routine that a value calls, with the arguments that it passes."""
    if value.op == "call":
        return value.attr, value.args
    return (value.attr, value.args[2:]) if value.op == "rare" else None
