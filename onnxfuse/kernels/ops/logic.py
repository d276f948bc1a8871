"""Comparisons, logic, bit operations and choice."""

from __future__ import annotations

import operator

from onnxfuse.errors import Unsupported
from onnxfuse.kernels.functions.basic import bits, equal, select
from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.ops.table import op

op("Equal", since=7)(equal)
op("Less", since=7)(operator.lt)
op("Greater", since=7)(operator.gt)
op("LessOrEqual")(operator.le)
op("GreaterOrEqual")(operator.ge)
op("Where")(select)

op("And", since=7)(operator.and_)
op("Or", since=7)(operator.or_)
op("Xor", since=7)(operator.xor)
op("Not")(operator.invert)

op("BitwiseAnd")(operator.and_)
op("BitwiseOr")(operator.or_)
op("BitwiseXor")(operator.xor)
op("BitwiseNot")(operator.invert)


@op("BitShift")
def bit_shift(x: Value, count: Value, direction: str) -> Value:
    """A count that is negative, or the width or more, shifts every bit out."""
    if direction not in ("LEFT", "RIGHT"):
        raise Unsupported("its direction is neither LEFT nor RIGHT")
    top = x.dtype.bitwidth - 1
    within = bits(count) <= top
    if direction == "LEFT":
        return select(within, x << (count & top), 0)
    return select(within, x >> (count & top), x >> top if x.dtype.is_signed() else 0)
