"""Figures for a kernel's sizes that pass its checks.

The scheduler plans for them, and the check starts from them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxfuse.format.body import Body
from onnxfuse.kernels.dtypes import BOOL, I64, in_memory
from onnxfuse.kernels.ir import Value, make, walk
from onnxfuse.kernels.primitives import PRIMITIVES
from onnxfuse.kernels.sizes import HUGE
from onnxfuse.kernels.tensors import Check

# A step this long sees past the rounding of a division, and most small divisors divide it.
_LONG_STEP = 720

# What the primitives do to sizes, without NumPy's cost.
_QUICK: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "select": lambda condition, a, b: a if condition else b,
    "broadcast": lambda a, b: b if a == 1 else a,
    "product": lambda a, b: max(min(a * b, HUGE), -HUGE),
}


class Example:
    """`figures` has one for each size of the inputs, and for each element that the host reads."""

    def __init__(self, figures: Mapping[Value, int]) -> None:
        self.figures = figures
        self._known: dict[Value, Any] = dict(figures)

    def __getitem__(self, value: Value) -> int:
        if value not in self._known:
            for step in walk([value], self._known.__contains__):
                if step not in self._known:
                    self._known[step] = _evaluate(step, [self._known[arg] for arg in step.args])
        return self._known[value]  # type: ignore[no-any-return]

    def of(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, values))

    def count(self, shape: Iterable[Value]) -> int:
        return abs(math.prod(self.of(shape)))

    def passes(self, checks: Sequence[Check]) -> int:
        """How many of the checks hold before the first that does not."""
        return next((k for k, check in enumerate(checks) if not self[check.holds]), len(checks))

    def repaired(self, checks: Sequence[Check], frozen: Collection[Value]) -> Example:
        """A nearby example that passes more of the checks: all of them, if a greedy search finds one."""
        best, passed = self, self.passes(checks)
        while passed < len(checks):
            score, moved = 0, best
            for tried in best._moves(checks[passed], frozen):
                # Most moves fail the very check that they were meant for.
                if tried[checks[passed].holds] and (count := tried.passes(checks)) > score:
                    score, moved = count, tried
                if score == len(checks):
                    break
            if score <= passed:
                break
            best, passed = moved, score
        return best

    def _moves(self, check: Check, frozen: Collection[Value]) -> Iterator[Example]:
        """Changes to one figure, or to all that equal it, that may bring a check's two sizes into line."""

        def gap(example: Example) -> int:
            return int(example[check.sizes[0]] - example[check.sizes[-1]] * (len(check.sizes) > 1))

        a, b = (int(self[size]) for size in (check.sizes[0], check.sizes[-1])) if check.sizes else (1, 1)
        for variable in (v for v in walk([check.holds])[::-1] if v in self.figures and v not in frozen):
            now = self.figures[variable]
            peers = [v for v, figure in self.figures.items() if figure == now and v not in frozen]
            for moved in [[variable], peers][: len(peers)]:
                tried = [now * b // (math.gcd(a, b) or 1), a, b, 2 * now, now + 1, 1, 0]
                if check.sizes and (rise := gap(self.with_(moved, now + _LONG_STEP)) - gap(self)):
                    root = now - gap(self) * _LONG_STEP // rise
                    tried = [root, root + 1, *tried]
                for figure in dict.fromkeys(tried):
                    if 0 <= figure < 2**31:
                        yield self.with_(moved, figure)

    def with_(self, variables: Iterable[Value], figure: int) -> Example:
        return Example({**self.figures, **dict.fromkeys(variables, figure)})


def variables(body: Body, number: int) -> list[Value]:
    """What an example has figures for, of one input."""
    kind = body.inputs[number]
    if kind.fixed is None:
        return [make("size", I64, (), (number, k)) for k in range(kind.rank)]
    return [make("item", in_memory(kind.dtype), (), (number, k)) for k in range(math.prod(kind.fixed))]


def fixed_sizes(body: Body) -> dict[Value, int]:
    shapes = enumerate(kind.fixed or () for kind in body.inputs)
    return {
        make("size", I64, (), (number, k)): size for number, shape in shapes for k, size in enumerate(shape)
    }


def typical(body: Body, checks: Sequence[Check]) -> Example:
    """The body's own figures where it has them, made to fit together."""
    figures, frozen = fixed_sizes(body), set(fixed_sizes(body))
    for number, kind in enumerate(body.inputs):
        own = variables(body, number)
        guesses = [1] * len(own)
        if kind.fixed is None:
            guesses = [1 if unit else 120 + 24 * (kind.rank - k) for k, unit in enumerate(kind.unit)]
            frozen.update(size for size, unit in zip(own, kind.unit, strict=True) if unit)
        figures.update(zip(own, kind.typical if len(kind.typical) == len(own) else guesses, strict=True))
    return Example(figures).repaired(checks, frozen)


def restrided(shape: Sequence[int], strides: Sequence[int], new: Sequence[int]) -> list[int] | None:
    """Strides that walk the same elements in a new shape, if there are any. call.c has its twin."""
    if math.prod(shape) <= 0 or math.prod(shape) != math.prod(new):
        return [0] * len(new)
    old = [pair for pair in zip(shape, strides, strict=True) if pair[0] != 1]
    result, left, stride = [], 1, 0
    for size in reversed(new):
        while left % size:
            more, step = old.pop()
            if left > 1 and step != stride * left:
                return None
            left, stride = left * more, stride if left > 1 else step
        result.append(stride if size > 1 else 0)
        left, stride = left // size, stride * size
    return result[::-1]


def _evaluate(value: Value, args: Sequence[Any]) -> Any:
    if value.op == "const":
        return value.number.item()
    if value.op == "address":
        return 0
    if value.op == "restride":
        rank, axis = value.attr
        sizes = [abs(size) for size in args]
        strides = restrided(sizes[:rank], args[rank : 2 * rank], sizes[2 * rank :])
        return strides is not None if axis < 0 else strides[axis] if strides else 0
    if value.op in _QUICK and value.dtype in (I64, BOOL):
        return (_QUICK[value.op](*args) + 2**63) % 2**64 - 2**63
    with np.errstate(all="ignore"):
        typed = [
            np.asarray(number).astype(arg.dtype.numpy()) for number, arg in zip(args, value.args, strict=True)
        ]
    return PRIMITIVES[value.op].evaluate(typed, value.dtype, value.attr).item()
