"""Loads in a new shape. Strides do that where they can, and a copy, made only then, where they cannot."""

from __future__ import annotations

from collections.abc import Callable

from onnxfuse.kernels.dtypes import BOOL, I64
from onnxfuse.kernels.example import Example
from onnxfuse.kernels.ir import Buffer, Value, make
from onnxfuse.kernels.sizes import (
    FALSE,
    TRUE,
    ZERO,
    Shape,
    choose,
    count,
    dense,
    equal,
    load,
    over,
    strides_of,
)

# A copy for each run of fewer elements than this saves too little.
MIN_RUN = 16

# Stores a load densely in a shape. Where the condition holds, the result is the load's own buffer instead.
type Copier = Callable[[Value, Shape, Value], Buffer]


class Reshaper:
    def __init__(self, example: Example, copy: Copier) -> None:
        self._example, self._copy = example, copy
        self._moved: dict[tuple[Value, Shape, Shape], Value] = {}

    def can_move(self, access: Value, old: Shape, new: Shape) -> bool:
        """Whether the example needs no copy of all its elements."""
        if len(access.args) == 1 or strides_of(access, len(old)) == dense(old):
            return True
        if access.attr is None:
            return False
        return bool(self._example[_restride(access, old, new, -1)] or self._steady_axes(access, old, new))

    def moved(self, access: Value, old: Shape, new: Shape) -> Value:
        if len(access.args) == 1:
            return access
        if strides_of(access, len(old)) == dense(old):
            return load(access.attr, access.args[0], dense(new))
        if (access, old, new) not in self._moved:
            works = _restride(access, old, new, -1)
            strides = tuple(_restride(access, old, new, k) for k in range(len(new)))
            self._moved[access, old, new] = (
                self._either(works, access, old, strides, dense(new))
                if self._example[works]
                else self._spread(access, old, new)
            )
        return self._moved[access, old, new]

    def kept(self, access: Value, old: Shape, new: Shape, condition: Value) -> Value:
        """The load as it is if the condition holds, and otherwise in the new shape, of no more axes."""
        if len(access.args) == 1 or condition is TRUE:
            return access
        otherwise = (ZERO,) * (len(old) - len(new)) + dense(new)
        return self._either(condition, access, old, strides_of(access, len(old)), otherwise)

    def _either(self, condition: Value, access: Value, old: Shape, own: Shape, copied: Shape) -> Value:
        """With its `own` strides if the condition holds, and otherwise from a copy."""
        strides = [choose(condition, a, b) for a, b in zip(own, copied, strict=True)]
        return load(self._copy(access, old, condition), choose(condition, access.args[0], ZERO), strides)

    def _steady_axes(self, access: Value, old: Shape, new: Shape) -> int:
        """For a load that is the same all along a row: how many of the last new axes stay within one."""
        if not old or access.args[-1] is not ZERO:
            return 0
        runs = {k: self._example.count(new[-k:]) for k in range(1, len(new))}
        return max(
            (k for k, run in runs.items() if run >= MIN_RUN and not self._example[old[-1]] % run), default=0
        )

    def _spread(self, access: Value, old: Shape, new: Shape) -> Value:
        """A row's value, copied once for each run of those axes: a group's mean, for each of its channels.

        If the real runs do not fit the rows, it is copied for each element.
        """
        outer = len(new) - self._steady_axes(access, old, new)
        run = count(new[outer:])
        fits = equal(over(old[-1], run) * run, old[-1])
        copy = self._copy(access, (*old[:-1], choose(fits, over(old[-1], run), old[-1])), FALSE)
        by_run = dense(new[:outer]) + (ZERO,) * (len(new) - outer)
        return load(copy, ZERO, [choose(fits, a, b) for a, b in zip(by_run, dense(new), strict=True)])


def _restride(access: Value, old: Shape, new: Shape, axis: int) -> Value:
    return make(
        "restride", BOOL if axis < 0 else I64, (*old, *strides_of(access, len(old)), *new), (len(old), axis)
    )
