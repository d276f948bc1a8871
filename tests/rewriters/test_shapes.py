import numpy as np
import onnx

from onnxfuse.format import groups
from onnxfuse.modelfile.read import read
from onnxfuse.rewriters.shapes import infer
from tests.support.models import grouped_ops, normal, parse, reasons, rewritten
from tests.support.running import assert_runs_like_original


def declared(model, name):
    (value,) = (value for value in model.graph.value_info if value.name == name)
    return [dim.dim_param or dim.dim_value or None for dim in value.type.tensor_type.shape.dim]


def test_only_proven_sizes_are_written():
    model = parse("""(float[N,M,8] a, float[N,1,8] b) => (float[?,?,?] y) {
        s = Add(a, b)  r = Relu(s)  y = Hardmax(r) }""")
    assert declared(rewritten(model)[0], "r") == [None, "M", 8]


def test_odd_dimensions():
    model = parse(
        "(float[A,3,B,C] x) => (float[?,?,?,?] y) { e = Exp(x)  t = Transpose(e)  n = Neg(t)  y = Add(n, n) }"
    )
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_value, dims[2].dim_param, dims[3].dim_param = -1, "?", "?"
    assert_runs_like_original(model, {"x": normal(2, 3, 4, 5)})


def test_stale_value_info_is_ignored():
    model = parse("(float[N,8] x) => (float[N,8] y) <float[1,8] e> { e = Exp(x)  y = Add(e, x) }")
    assert_runs_like_original(model, {"x": normal(5, 8)})


def test_rank_is_followed_through_shape_arithmetic():
    model = parse(
        """(float[B,T] x) => (float[?,?,?] y) <int64[1] one = {1}> {
        s = Shape(x)  t = Concat<axis = 0>(s, one)  r = Reshape(x, t)  e = Exp(r)  y = Neg(e) }""",
        opset=13,
    )
    assert grouped_ops(model) == [["Shape", "Concat", "Reshape", "Exp", "Neg"]]


def test_rank_after_squeeze_without_axes_is_unknown():
    model = parse("(float[N,8] x) => (float[] y) { s = Squeeze(x)  e = Exp(s)  y = Neg(e) }")
    assert "unknown" in reasons(model)["e"]


def test_rank_after_branches_that_disagree_is_unknown():
    model = parse("""(bool c, float[N] a, float[N,M] b) => (float[] y) {
        v = If(c) <then_branch = t () => (float[N] p) { p = Neg(a) }, else_branch = e () => (float[N,M] q) { q = Neg(b) }>
        n = Exp(v)  y = Neg(n) }""")
    assert "unknown" in reasons(model)["n"]


def test_rank_of_a_loop_value_that_grows_is_unknown():
    model = parse("""(int64 n, float[N] x) => (float[] y) <int64[1] zero = {0}> {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
            d = Identity(c)  e = Exp(v)  m = Neg(e)  w = Unsqueeze(m, zero) }> }""")
    assert grouped_ops(model) == []


def test_bodies_are_fused_and_read_a_groups_intermediate():
    model = parse("""(int64 n, bool go, float[N] x) => (float[N] y, float[N] z) {
        a = Exp(x)  b = Neg(a)
        y = Loop(n, "", b) <body = loop (int64 i, bool c, float[N] v) => (bool d, float[N] w) {
            d = Identity(c)
            w = If(go) <then_branch = t () => (float[N] p) { s = Add(v, a)  p = Tanh(s) },
                        else_branch = e () => (float[N] q) { m = Mul(v, a)  q = Abs(m) }> }>
        z = Add(y, b) }""")
    feeds = [{"n": np.array(3), "go": np.array(go), "x": normal(7)} for go in (True, False)]
    fused = assert_runs_like_original(model, *feeds, fuse_all=False)
    assert len(groups.calls(fused)) == 3
    onnx.checker.check_model(fused, full_check=True)


def test_scan_body_is_fused():
    model = parse("""(float[4] start, float[T,4] xs) => (float[4] last, float[T,4] ys) {
        last, ys = Scan(start, xs) <num_scan_inputs = 1, body = b (float[4] h, float[4] x) => (float[4] g, float[4] y) {
            s = Add(h, x)  g = Tanh(s)  y = Neg(g) }> }""")
    assert_runs_like_original(model, {"start": normal(4), "xs": normal(6, 4)}, fuse_all=False)


def typical_sizes(model, name, **samples):
    facts = infer(read(model).model, samples)
    return next(fact.typical for value, fact in facts.items() if value.name == name)


def test_unknown_sizes_that_meet_are_expected_to_be_equal():
    model = parse("""(float[?,4] a, float[?,?] b, float[?,?] c) => (float[?,?] y) {
        s = Add(b, a)  y = Concat<axis = 1>(c, s) }""")
    rows, columns = typical_sizes(model, "c", a=(7, 4))
    assert typical_sizes(model, "b", a=(7, 4)) == (7, 4) and rows == 7 and columns != 4


def test_sizes_pass_through_a_scaler():
    model = parse(
        "(float[N,2] x) => (float[N,2] y) { s = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x)  y = Exp(s) }"
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert typical_sizes(model, "s", x=(9, 2)) == (9, 2)
