"""What a body must give, with the error that a right kernel may have."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxfuse.checking import moves, totals
from onnxfuse.checking.bounds import Bounded, elementwise, rounded
from onnxfuse.format.body import Array, Body, Step


def expected(body: Body, inputs: Sequence[Array]) -> list[Bounded]:
    """Raises InvalidInputs if a right kernel might refuse them."""
    with np.errstate(all="ignore"):
        values = [Bounded.exactly(array) for array in [*inputs, *(x.numpy() for x in body.constants)]]
        for step in body.steps:
            operands = [None if number is None else values[number] for number in step.operands]
            results = _rule(step.op_type)(step, operands)
            values += [x for x, number in zip(results, step.results, strict=False) if number is not None]
        return [rounded(values[number]) for number in body.outputs]


def _rule(op_type: str) -> Callable[[Step, Sequence[Bounded | None]], list[Bounded]]:
    if op_type in moves.OPS:
        return moves.moved
    return totals.reduced if op_type in totals.OPS else elementwise
