"""onnxruntime's optimised graph keeps every fusion of its own that it had before."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.models import grouped_ops, normal, parse, rewritten
from tests.support.running import host_session, library_for

IMAGE, ROWS = "float[1,32,8,8]", "float[B,T,32]"
WEIGHTS = {
    "w": normal(32, 32, 3, 3),
    "m": normal(32, 32),
    "c": abs(normal(32)),
    "per_channel": normal(32, 1, 1),
    "q": np.ones((32, 32), np.int8),
    "qw": np.ones((32, 32, 1, 1), np.int8),
    "zero": np.array(0, np.uint8),
    "signed_zero": np.array(0, np.int8),
    "border": np.array([0, 0, 1, 1] * 2),
    **{
        name: np.array(v, np.float32) for name, v in {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5}.items()
    },
}
CONV = "Conv<pads = [1, 1, 1, 1]>"
CASES = {
    "conv tail": (
        IMAGE,
        f"a = {CONV}(x, w)  b = BatchNormalization(a, c, c, c, c)  d = Mul(b, per_channel)  y = Relu(d)",
    ),
    "residual": (IMAGE, f"a = {CONV}(x, w)  b = {CONV}(a, w)  s = Add(a, b)  r = Relu(s)  y = {CONV}(r, w)"),
    "blocked silu": (IMAGE, f"a = {CONV}(x, w)  s = Sigmoid(a)  p = Mul(a, s)  y = {CONV}(p, w)"),
    "blocked gelu": (
        IMAGE,
        f"a = {CONV}(x, w)  d = Div(a, root)  e = Erf(d)  s = Add(e, one)  p = Mul(a, s)  g = Mul(p, half)  y = {CONV}(g, w)",
    ),
    "gemm tail": ("float[N,32]", "p = MatMul(x, m)  s = Add(p, c)  y = Relu(s)"),
    "scales": (ROWS, "p = MatMul(x, m)  s = Mul(p, half)  d = Div(s, two)  y = MatMul(d, m)"),
    "pad": (IMAGE, "p = Pad(x, border)  y = Conv(p, w)"),
    "pool": (IMAGE, f"a = {CONV}(x, w)  p = GlobalAveragePool(a)  s = Sigmoid(p)  y = {CONV}(s, w)"),
    "channels last": (IMAGE, f"a = {CONV}(x, w)  t = Transpose<perm = [0, 2, 3, 1]>(a)  y = Sqrt(t)"),
    "transposed product": (ROWS, "e = Exp(x)  t = Transpose<perm = [0, 2, 1]>(e)  y = MatMul(x, t)"),
    "transposes": (
        ROWS,
        "t = Transpose<perm = [2, 0, 1]>(x)  e = Exp(t)  n = Neg(e)  y = Transpose<perm = [1, 2, 0]>(n)",
    ),
    "integer matmul": (
        ROWS,
        """i, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(i, q, z, signed_zero)  f = Cast<to = 1>(p)
        k = Mul(s, half)  g = Mul(f, k)  y = Add(g, c)""",
    ),
    "qdq": (
        IMAGE,
        """i = QuantizeLinear(x, half, zero)  f = DequantizeLinear(i, half, zero)  k = DequantizeLinear(qw, half, signed_zero)
        a = Conv(f, k)  j = QuantizeLinear(a, two, zero)  g = DequantizeLinear(j, two, zero)  s = Sigmoid(g)
        p = Mul(g, s)  o = QuantizeLinear(p, one, zero)  y = DequantizeLinear(o, one, zero)""",
    ),
}


def host_ops(model, path, library=None):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    if library:
        options.register_custom_ops_library(str(library.path))
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("name", CASES)
def test_host_keeps_its_fusion(name, tmp_path):
    kind, nodes = CASES[name]
    model = parse(f"({kind} x) => (float[] y) {{ {nodes} }}", **WEIGHTS)
    fused, _ = rewritten(model)
    assert grouped_ops(model, fuse_all=True)
    assert host_ops(fused, tmp_path / "b.onnx", library_for(fused)) == host_ops(model, tmp_path / "a.onnx")


def test_what_follows_a_tail_is_still_fused():
    model = parse(
        f"({IMAGE} x) => (float[] y) {{ a = {CONV}(x, w)  r = Relu(a)  s = Sin(r)  y = Add(s, r) }}",
        **WEIGHTS,
    )
    assert grouped_ops(model) == [["Sin", "Add"]]


def test_what_has_left_the_blocked_layout_is_fused_with_no_further_reorder(tmp_path):
    nodes = f"a = {CONV}(x, w)  p = GlobalAveragePool(a)  g = {CONV}(p, w)  e = Mul(a, g)  s = Add(a, e)  y = {CONV}(s, w)"
    model = parse(f"({IMAGE} x) => (float[] y) {{ {nodes} }}", **WEIGHTS)
    fused, _ = rewritten(model)
    assert grouped_ops(model) == [["Mul", "Add"]]
    gained = host_ops(fused, tmp_path / "b.onnx", library_for(fused)) - host_ops(model, tmp_path / "a.onnx")
    assert [op.split("_")[0] for op in gained] == ["FusionGroup"]


def test_transposes_around_a_norm_go_with_it():
    norm = "t{0} = Transpose<perm = [0, 2, 1]>({1})  n{0} = LayerNormalization(t{0}, c)  {2} = Transpose<perm = [0, 2, 1]>(n{0})"
    nodes = f"{norm.format(1, 'x', 'a')}  b = Conv(a, k)  s = Add(a, b)  {norm.format(2, 's', 'y')}"
    model = parse(f"(float[B,32,T] x) => (float[] y) {{ {nodes} }}", c=normal(32), k=normal(32, 32, 1))
    assert [node.op_type.split("_")[0] for node in rewritten(model)[0].graph.node] == [
        "FusionGroup",
        "Conv",
        "FusionGroup",
    ]


def test_shape_arithmetic_is_left():
    model = parse("""(float[N,M] x) => (float[?,?] y) <int64 k = {2}> {
        s = Shape(x)  a = Mul(s, k)  b = Div(a, k)  y = Reshape(x, b) }""")
    assert grouped_ops(model) == []


@pytest.mark.parametrize("tail", ["p = Mul(a, r)  h = Div(p, six)", "p = Div(r, six)  h = Mul(p, a)"])
def test_hard_swish_is_respelt_and_needs_no_reorders(tail, tmp_path):
    nodes = f"a = {CONV}(x, w)  s = Add(a, three)  r = Clip(s, none, six)  {tail}  y = {CONV}(h, w)"
    model = parse(
        f"({IMAGE} x) => (float[] y) <float none = {{0}}, float three = {{3}}, float six = {{6}}> {{ {nodes} }}",
        **WEIGHTS,
    )
    fused, reasons = rewritten(model)
    assert [node.op_type for node in fused.graph.node] == ["Conv", "HardSigmoid", "Mul", "Conv"]
    assert "respelt" in reasons["h"]
    before, after = (host_ops(each, tmp_path / "a.onnx")["ReorderInput"] for each in (model, fused))
    # onnxruntime 1.24 leaves its blocked layout for either spelling.
    assert after <= (before if onnxruntime.__version__.startswith("1.24.") else 1)
    feeds = {"x": normal(1, 32, 8, 8) / 8}
    np.testing.assert_allclose(
        host_session(fused).run(None, feeds), host_session(model).run(None, feeds), atol=1e-4
    )
    assert "HardSigmoid" not in [node.op_type for node in rewritten(model, skip=["Clip"])[0].graph.node]
