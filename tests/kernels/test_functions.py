"""The float32 functions' accuracy, and every faster alternative against its reference."""

import numpy as np
import pytest
from onnx_ir import DataType

from onnxfuse.kernels.definitions import DEFINITIONS
from onnxfuse.kernels.functions.gates import softplus
from onnxfuse.kernels.ir import callee, const, make, walk
from onnxfuse.kernels.primitives import PRIMITIVES
from tools import accuracy


@pytest.mark.parametrize("name", accuracy.FUNCTIONS)
def test_function_is_within_four_ulp(name):
    assert max(accuracy.worst(name, step=10007))[0] <= 4


def interpret(root, arguments):
    """An IR value by its primitives' NumPy references."""
    known = {}
    for value in walk([root]):
        args = [known[arg] for arg in value.args]
        if called := callee(value):
            result = interpret(called[0].traced(called[1]), [known[arg] for arg in called[1]])
            known[value] = np.where(args[0], result, args[1]) if value.op == "rare" else result
        elif value.op in PRIMITIVES:
            known[value] = PRIMITIVES[value.op].evaluate(args, value.dtype, value.attr)
        else:
            known[value] = value.number if value.op == "const" else arguments[value.attr]
    return known[root]


def operand_lists(dtype):
    x, y = (make("param", dtype, (), position) for position in range(2))
    constants = [const(number, dtype) for number in (-2, -1, -0.5, 0.5, 0, 1, 2, 3, 4, 7)]
    pairs = [(x, y), *((x, c) for c in constants), *((c, y) for c in constants)]
    return [(x,), *pairs, *([(softplus(x),), (x / 3,)] if dtype.is_floating_point() else [])]


def samples(dtype):
    """For x and for y. An integer y is a divisor, so it is never 0."""
    rng = np.random.default_rng(0)
    if dtype.is_integer():
        return [rng.integers(low, 100, 2000).astype(dtype.numpy()) for low in (-100, 1)]
    special = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e6])
    return [
        np.concatenate([f(special, 8), rng.normal(0, 3, 2000).astype(np.float32)])
        for f in (np.repeat, np.tile)
    ]


ALTERNATIVES = [(definition, *pair) for definition in DEFINITIONS for pair in definition.alternatives]


@pytest.mark.parametrize(("definition", "guard", "formula"), ALTERNATIVES)
def test_alternative_agrees_with_its_reference(definition, guard, formula):
    tried = 0
    for dtype in DataType.FLOAT, DataType.INT32:
        # A guard that holds for floats need not rule out integers, which its op may never pass.
        if tried:
            break
        for operands in operand_lists(dtype):
            try:
                if not guard(*operands):
                    continue
                pair = formula(*operands), definition.reference(*operands)
            except TypeError:  # not this many operands
                continue
            tried += 1
            actual, wanted = (interpret(value, samples(dtype)) for value in pair)
            np.testing.assert_allclose(
                *np.broadcast_arrays(actual, wanted), rtol=1e-6, atol=1e-6 * ("gelu" in str(formula)) + 1e-44
            )
    assert tried
