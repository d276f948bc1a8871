"""What a body must give, with the error that a right kernel may have."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxfuse.checking import moves, totals
from onnxfuse.checking.bounds import Bounded, elementwise, rounded
from onnxfuse.format.body import Array, Body


def expected(body: Body, inputs: Sequence[Array]) -> list[Bounded]:
    """Raises InvalidInputs if a right kernel might refuse them."""
    with np.errstate(all="ignore"):
        values = [Bounded.exactly(array) for array in [*inputs, *(x.numpy() for x in body.constants)]]
        for step in body.steps:
            operands = [None if number is None else values[number] for number in step.operands]
            rule = (
                moves.moved
                if step.op_type in moves.OPS
                else totals.reduced
                if step.op_type in totals.OPS
                else elementwise
            )
            values += [
                x for x, number in zip(rule(step, operands), step.results, strict=False) if number is not None
            ]
        return [rounded(values[number]) for number in body.outputs]
