"""The primitives that every op is written in. A back end spells each; the NumPy reference defines it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnxfuse.format.body import Array

# The C library's float64 functions that kernels may call, element by element.
LIBM: dict[str, Callable[..., Any]] = {
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "fmod")},
    "pow": np.float_power,  # np.pow takes a square root for 0.5, which differs at -inf
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
}

# Work is counted in vector additions. An operation that goes lane by lane costs at least this many.
LANE_BY_LANE = 200
# Between int64 and a float, AVX2 converts one element at a time.
WIDE_CAST = 10


@dataclass(frozen=True)
class Primitive:
    reference: Callable[..., Any]
    work: int = 1

    def evaluate(self, args: Sequence[Any], dtype: DataType, attr: Any) -> Array:
        with np.errstate(all="ignore"):
            result = self.reference(*args) if attr is None else self.reference(attr, *args)
            return np.asarray(result).astype(dtype.numpy())


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return np.float64(a) * b + c


def _integer_power(base: Any, exponent: Any) -> Any:
    return np.power(np.uint64(base), np.uint64(exponent))


PRIMITIVES = {
    # Integers wrap around; floats round as IEEE 754 says.
    "add": Primitive(np.add),
    "sub": Primitive(np.subtract),
    "mul": Primitive(np.multiply),
    "neg": Primitive(np.negative),
    "div": Primitive(np.divide, 6),
    # A float32 quotient that may be the nearest but one. The dividend is not infinite; the divisor is 1 to
    # 2**100.
    "ratio": Primitive(np.divide, 6),
    "sqrt": Primitive(np.sqrt, 8),
    "floor": Primitive(np.floor),
    "ceil": Primitive(np.ceil),
    "rint": Primitive(np.rint),
    # Integer division towards zero. The divisor is never 0 or, if signed, -1.
    "quotient": Primitive(lambda a, b: (a - np.fmod(a, b)) // b, 100),
    "integer_power": Primitive(_integer_power, LANE_BY_LANE),
    # a * b + c: `mad` may round the product, `fma` (float32 only) does not.
    "mad": Primitive(_multiply_add),
    "fma": Primitive(_multiply_add),
    # a * 2**n in float32, for a whole n within +-250 and, to round only once, a near 1.
    "ldexp": Primitive(lambda a, n: np.float64(a) * np.exp2(np.float64(n))),
    "libm": Primitive(lambda name, *args: LIBM[name](*args), LANE_BY_LANE),
    # On booleans and integers. A shift is by less than the width.
    "and": Primitive(np.bitwise_and),
    "or": Primitive(np.bitwise_or),
    "xor": Primitive(np.bitwise_xor),
    "not": Primitive(np.invert),
    "shl": Primitive(np.left_shift),
    "shr": Primitive(np.right_shift),
    "less": Primitive(np.less),
    "less_equal": Primitive(np.less_equal),
    "equal": Primitive(np.equal),
    "select": Primitive(np.where),
    # Between numeric types. A float is within the range of the integer type that it becomes.
    "convert": Primitive(lambda a: a),
    "bitcast": Primitive(lambda dtype, a: np.asarray(a).view(dtype.numpy()), 0),
    # Between float32 and the bits of a float16.
    "from_half": Primitive(lambda bits: np.asarray(bits).view(np.float16)),
    "to_half": Primitive(lambda a: np.asarray(a).astype(np.float16).view(np.uint16)),
}
