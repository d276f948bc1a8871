import numpy as np
import pytest

from onnxfuse.kernels.reuse import in_place
from tests.support.models import kernel_of, normal, parse
from tests.support.running import assert_runs_like_original

CASES = {
    "a = Exp(x)  y = Add(a, b)": [(0, 0)],
    "y = Softmax(x)": [(0, 0)],
    "y = Softmax<axis = 0>(x)": [(0, 0)],
    "y = LayerNormalization(x, b)": [(0, 0)],
    "t = Transpose(x)  y = Neg(t)": [],
    "t = Transpose(x)  y = Add(x, t)": [],
    "r = Slice(x, last, first, last, last)  y = Neg(r)": [],
    "s = ReduceSum<keepdims = 0>(x, last)  y = Sub(x, s)": [],
    "g = Gather(x, order)  y = Add(g, x)": [],
}
CONSTANTS = {
    "b": normal(200),
    "last": np.array([-1]),
    "first": np.array([-999]),
    "order": np.arange(200)[::-1],
}


@pytest.mark.parametrize("nodes", CASES)
def test_input_is_written_over_only_where_that_is_safe(nodes):
    assert (
        in_place([kernel_of(parse(f"(float[200,200] x) => (float[] y) {{ {nodes} }}", **CONSTANTS))])
        == CASES[nodes]
    )
    between = f"(float[200,200] v, float[200,200] w) => (float[] z) {{ x = MatMul(v, w)  {nodes}  z = MatMul(y, w) }}"
    feeds = {"v": normal(200, 200), "w": np.eye(200, dtype=np.float32)}
    assert_runs_like_original(parse(between, **CONSTANTS), feeds, tolerance=1e-4)


def test_only_the_last_reader_of_an_input_takes_its_place():
    assert in_place([kernel_of("(float[N] x) => (float[N] y, float[N] z) { y = Exp(x)  z = Neg(x) }")]) == [
        (0, 1)
    ]
