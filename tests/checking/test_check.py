import numpy as np
import pytest

from onnxfuse.checking.check import WrongResult, check, runners
from tests.support.models import kernel_of
from tests.support.running import library_of


def vector(nodes):
    return kernel_of(
        f"(float[N,M] x) => (float[N,M] y) <float one = {{1}}, float nan = {{nan}}> {{ {nodes} }}"
    )


def verdict(nodes, computed_as=None, spoil=lambda y: y):
    kernel = vector(computed_as or nodes)
    run = runners(library_of([kernel]), kernel)[-1]
    return check(vector(nodes), [lambda inputs: [spoil(run(inputs)[0])]])


@pytest.mark.parametrize(
    "nodes",
    [
        "e = Exp(x)  y = Sub(e, one)",
        "e = Exp(x)  l = Log(e)  y = Floor(l)",
        "s = Sin(x)  r = Reciprocal(s)  y = Tan(r)",
    ],
)
def test_cancellation_steps_and_poles_raise_no_alarm(nodes):
    assert verdict(nodes) > 1000


def test_wrong_op_is_caught():
    with pytest.raises(WrongResult):
        verdict("y = Gelu(x)", computed_as='y = Gelu<approximate = "tanh">(x)')


@pytest.mark.parametrize(
    ("nodes", "factor"), [("y = Add(x, one)", 1 + 2**-23), ("e = Exp(x)  y = Mul(e, x)", 1 + 2**-19)]
)
def test_slight_error_is_caught(nodes, factor):
    with pytest.raises(WrongResult):
        verdict(nodes, spoil=lambda y: y * np.float32(factor) if (abs(y) < 1e30).all() else y)


def test_wrong_last_element_is_caught():
    def spoil(y):
        y[-1:, -1:] = 7
        return y

    with pytest.raises(WrongResult):
        verdict("y = Tanh(x)", spoil=spoil)


def test_nothing_but_nan_is_not_a_pass():
    assert verdict("y = Add(x, nan)") == 0


def test_divisors_are_valid():
    kernel = kernel_of("(int32[N] a, int32[N] b) => (int32[N] y) { y = Div(a, b) }")
    assert check(kernel, runners(library_of([kernel]), kernel)) > 500
