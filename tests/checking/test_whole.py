"""The comparison of a fused model with its original."""

import dataclasses

import numpy as np
import pytest

import onnxfuse
from onnxfuse import OnnxfuseError, pipeline
from onnxfuse.checking import whole
from onnxfuse.rewriters import fuse
from tests.support.models import kernel_of, normal, parse

LAYERS = (
    "(float[N,8] x) => (float[N,8] y) { a = Mul(x, g)  b = Abs(a)  c = MatMul(b, w)  d = Neg(c)  y = Exp(d) }"
)
WEIGHTS = {"g": normal(8), "w": normal(8, 8)}


def outcome(model, folder, **options):
    return tuple(
        onnxfuse.optimize(model, folder / "out.onnx", device="cpu", **options).report["model_check"].values()
    )


def test_every_group_is_judged(tmp_path):
    assert outcome(parse(LAYERS, **WEIGHTS), tmp_path) == ("passed", "2 of 2 groups judged on real values")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.onnx", "out.so"]


# Each holds the nodes `d = Neg(c)  e = Exp(d)`, and gives them the elements of x.
NESTED = {
    "main": "c = MatMul(x, w)  d = Neg(c)  e = Exp(d)  y = MatMul(e, w)",
    "If": """c = MatMul(x, w)  s = ReduceMax<keepdims = 0>(c)  go = Cast<to = 9>(s)  y = If(go) <
        then_branch = t () => (float[N,8] e) { d = Neg(c)  e = Exp(d) },
        else_branch = f () => (float[N,8] g) { a = Abs(c)  g = Tanh(a) }>""",
    "If in Loop": """y, all = Loop(two, "", x) <body = b (int64 i, bool on, float[N,8] v) => (bool still, float[N,8] u, int64 j) {
        still = Identity(on)  j = Identity(i)  c = MatMul(x, w)  u = If(on) <
            then_branch = t () => (float[N,8] e) { d = Neg(c)  e = Exp(d) },
            else_branch = f () => (float[N,8] g) { g = Identity(v) }> }>""",
    "Scan": """y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [0],
        body = b (float[8] c) => (float[8] e) { d = Neg(c)  e = Exp(d) }>""",
}


def nested(where):
    return parse(
        f"(float[N,8] x) => (float[N,8] y) {{ {NESTED[where]} }}",
        w=np.eye(8, dtype=np.float32),
        two=np.array(2),
    )


@pytest.mark.parametrize("where", NESTED)
def test_kernel_that_is_wrong_only_on_real_values_is_named(where, tmp_path, monkeypatch):
    shape = "8" if where == "Scan" else "N,8"
    planted = kernel_of(
        f"(float[{shape}] c) => (float[{shape}] y) <float cap = {{77}}> {{ d = Neg(c)  e = Exp(d)  hit = Equal(c, cap)  y = Where(hit, cap, e) }}"
    )
    real = pipeline.schedule
    monkeypatch.setattr(
        pipeline,
        "schedule",
        lambda body: (
            dataclasses.replace(planted, body=body) if body.steps[0].op_type == "Neg" else real(body)
        ),
    )
    with pytest.raises(OnnxfuseError, match=r"group 'FusionGroup_\d' is wrong at the node 'e': it gave 77"):
        outcome(nested(where), tmp_path, inputs={"x": np.full((2, 8), 77, np.float32)})
    assert not list(tmp_path.iterdir())


def test_group_in_an_untaken_branch_is_not_counted(tmp_path):
    assert outcome(nested("If"), tmp_path, skip=["ReduceMax"]) == (
        "passed",
        "1 of 2 groups judged on real values",
    )


def test_wrong_rewrite_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(fuse, "tidy", lambda model, facts: setattr(model.graph[1], "op_type", "Neg"))
    with pytest.raises(OnnxfuseError, match="outputs are not the original's"):
        outcome(parse(LAYERS, **WEIGHTS), tmp_path)


def test_chaos_raises_no_alarm(tmp_path):
    model = parse(
        "(float[N,99] x) => (float[N,99] y) <float k = {1e9}> { t = Tanh(x)  m = Mul(t, k)  y = Sin(m) }"
    )
    assert outcome(model, tmp_path, skip=["Sin"]) == (
        "passed",
        "1 of 1 groups judged on real values; the model magnifies differences in rounding",
    )


def test_random_model_is_judged_by_its_groups(tmp_path):
    model = parse("(float[N,8] x) => (float[N,8] y) { r = RandomNormalLike(x)  s = Add(x, r)  y = Exp(s) }")
    assert outcome(model, tmp_path) == (
        "passed",
        "1 of 1 groups judged on real values; its outputs are random",
    )


@pytest.mark.parametrize(
    "nodes",
    [
        "z = Sub(x, x)  y = Div(z, z)",
        "e = Exp(x)  n = Neg(e)  y = acme.Unknown(n)",
        "y = RandomNormalLike(x)",
    ],
)
def test_nothing_compared_is_never_a_pass(nodes, tmp_path):
    assert outcome(parse(f"(float[N,8] x) => (float[N,8] y) {{ {nodes} }}"), tmp_path)[0] == "not compared"


def test_endless_model_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(whole, "MAX_SECONDS", 2)
    model = parse("""(float[N] x) => (float[N] y) <bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] w) { d = Identity(c)  w = Neg(v) }> }""")
    assert outcome(model, tmp_path) == ("not compared", "it took more than 2 s")


def test_large_model_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(whole, "MAX_BYTES", 100)
    assert outcome(parse(LAYERS, **WEIGHTS), tmp_path)[0] == "not compared"
    assert outcome(parse(LAYERS, **WEIGHTS), tmp_path, check=False)[0] == "skipped"
