import numpy as np

from onnxfuse.format import groups
from tests.support.models import grouped_ops, normal, parse, reasons, rewritten
from tests.support.running import assert_runs_like_original, run_fused


def test_folded_scalar_is_embedded():
    model = parse("""(float[N] x) => (float[N] y) <int64 d = {64}> {
        f = Cast<to = 1>(d)  r = Sqrt(f)  s = Div(x, r)  y = Neg(s) }""")
    fused = assert_runs_like_original(model, {"x": normal(5)})
    assert [list(node.input) for node in fused.graph.node] == [["x"]]
    assert not fused.graph.initializer


def test_common_subexpressions_and_identities_go():
    model = parse("""(float[N] x) => (float[N] y) <float c = {2}, float d = {2}> {
        i = Identity(x)  a = Mul(x, c)  b = Mul(i, d)  y = Add(a, b) }""")
    assert grouped_ops(model) == [["Mul", "Add"]]


def test_zeros_of_either_sign_are_not_common():
    model = parse("""(float[N] x) => (float[N] y) <float c = {0.0}, float d = {-0.0}> {
        a = Div(x, c)  b = Div(x, d)  y = Sub(a, b) }""")
    assert run_fused(model, x=np.float32([1]))[0] == np.inf


def test_random_ops_are_not_common():
    model = parse(
        "(float[N] x) => (float[N] y) { a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"
    )
    assert run_fused(model, x=normal(9))[0].any()


def test_large_constant_is_neither_folded_nor_grouped():
    model = parse("""(float[N,1] x) => (float[16384,16384] y) <float c = {1}, int64[2] s = {16384, 16384}> {
        big = Expand(c, s)  e = Exp(big)  n = Neg(e)  y = Add(x, n) }""")
    assert rewritten(model)[0].ByteSize() < 1000
    assert reasons(model)["e"] == "onnxruntime folds it into a constant"


def test_group_of_constants_alone():
    model = parse("() => (float y) <float c = {0}> { y = Exp(c) }")
    assert run_fused(model) == [1]


def test_overridable_initializer_is_not_a_constant():
    model = parse("(float[N] x, float s = {2}) => (float[N] y) { n = Neg(s)  y = Mul(x, n) }")
    assert_runs_like_original(model, {"x": normal(3)}, {"x": normal(3), "s": np.array(5, np.float32)})


def test_ir_3_initializers_stay_constants():
    model = parse(
        "(float[N] x, float s = {2}) => (float[N] y) { m = Mul(x, s)  y = Neg(m) }", opset=8, ir_version=3
    )
    fused = assert_runs_like_original(model, {"x": normal(3)})
    assert ([value.name for value in fused.graph.input], fused.ir_version) == (["x"], 8)
    assert groups.stored(fused)[1][0].constants
