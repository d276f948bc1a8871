"""The second plan that a CPU kernel has for axes of a few elements."""

import numpy as np
import pytest

from onnxfuse.checking import samples
from onnxfuse.checking.check import compare, runners
from onnxfuse.checking.expected import expected
from onnxfuse.kernels.cpu.bundles import seats
from tests.support.models import kernel_of, normal, parse
from tests.support.running import library_of

CONSTANTS = {"last": np.array([-1]), "pairs": np.array([1, 3]), "parts": np.array([3, 1])}
# The inputs, the nodes, and their shapes: as planned, with a few rows, and with other channels.
CASES = {
    "colour matrix": (
        "float[N500,1,N3] x, float[N3,N3] w",
        "p = Mul(x, w)  y = ReduceSum<keepdims = 0>(p, last)",
        [[(1001, 1, 3), (3, 3)], [(5, 1, 3), (3, 3)], [(50, 1, 4), (2, 4)], [(50, 3, 3), (3, 3)]],
    ),
    "unit vectors": (
        "float[N500,N4] x",
        "n = ReduceL2(x, last)  y = Div(x, n)",
        [[(1001, 4)], [(1, 4)], [(0, 4)], [(70, 5)], [(70, 1)]],
    ),
    "pooling": (
        "float[H,N2,W,N2] x",
        "r = Relu(x)  y = ReduceMax<keepdims = 0>(r, pairs)",
        [[(9, 2, 70, 2)], [(40, 2, 13, 2)], [(40, 2, 3, 2)], [(9, 3, 70, 2)]],
    ),
    "alpha": (
        "float[N500,N4] x, float[N500,N3] w",
        "c, a = Split<axis = 1>(x, parts)  p = Mul(c, a)  y = Add(p, w)",
        [[(1001, 4), (1001, 3)], [(70, 4), (1, 3)], [(70, 4), (70, 1)]],
    ),
}


def kernel_for(name):
    inputs, nodes, _ = CASES[name]
    return kernel_of(parse(f"({inputs}) => (float[] y) {{ {nodes} }}", **CONSTANTS))


@pytest.mark.parametrize("name", CASES)
def test_few_channels_take_one_pass_of_shuffles(name):
    (nest,) = kernel_for(name).unrolled.nests
    assert (len(nest.passes), nest.reduced) == (1, frozenset())
    assert any(seat.period > 1 for seat in seats(nest).values())


@pytest.mark.parametrize("name", CASES)
def test_both_plans_are_right(name):
    kernel = kernel_for(name)
    for shapes in CASES[name][2]:
        inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        (wanted,) = expected(kernel.body, inputs)
        for run in runners(library_of([kernel]), kernel):
            assert compare(*run(inputs), wanted) == wanted.value.size


def test_check_tries_both_plans_on_ragged_rows():
    kernel = kernel_for("unit vectors")
    shapes = {x.of(kernel.inputs[0].shape) for x in samples.examples(kernel, np.random.default_rng(0))}
    assert {channels == 4 for rows, channels in shapes if rows % 16} == {True, False}


def test_channels_that_all_lie_alike_need_no_second_plan():
    assert kernel_of("(float[N500,3] x, float[3] b) => (float[N500,3] y) { y = Add(x, b) }").unrolled is None
