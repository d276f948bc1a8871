import numpy as np
import pytest

from onnxfuse.checking.check import check, runners
from tests.support import layouts
from tests.support.models import kernel_of, normal, parse, rewritten
from tests.support.running import (
    assert_runs_like_original,
    assert_same_bits,
    host_session,
    kernel_session,
    library_of,
    run_fused,
)

LAST = np.array([-1])


@pytest.mark.parametrize("name", layouts.CASES)
def test_every_layout(name):
    kernel = layouts.kernel_for(name)
    layouts.assert_right_at_every_shape(name, kernel, runners(library_of([kernel]), kernel))


def test_dropped_axis_broadcasts_by_column():
    x = normal(4, 4)
    model = parse(
        "(float[4,4] x) => (float[4,4] y) { m = ReduceMean<keepdims = 0>(x, last)  y = Sub(x, m) }", last=LAST
    )
    np.testing.assert_allclose(run_fused(model, x=x)[0], x - x.mean(-1), atol=1e-6)


def test_reduced_axis_that_turns_out_to_broadcast():
    model = parse(
        "(float[N,M] x, float[N,M] z) => (float[N,M] y) { s = ReduceSum(x, last)  y = Add(s, z) }", last=LAST
    )
    shapes = [((5, 40), (5, 40)), ((5, 1), (5, 40)), ((1, 40), (5, 40)), ((5, 40), (1, 7)), ((5, 0), (5, 3))]
    for x, z in ((normal(*x), normal(*z)) for x, z in shapes):
        np.testing.assert_allclose(run_fused(model, x=x, z=z)[0], x.sum(1, keepdims=True) + z, atol=1e-5)


@pytest.mark.parametrize("shape", [[], [4], [4, 1], [2, 1, 1]])
def test_written_out_norm_takes_any_scale(shape):
    model = parse(
        "(float[2,4,4] x) => (float[2,4,4] y) { n = ReduceL2(x, last)  u = Div(x, n)  y = Mul(u, gamma) }",
        last=LAST,
        gamma=normal(*shape),
    )
    assert_runs_like_original(model, {"x": normal(2, 4, 4)})


def test_half_norm_survives_outliers():
    x = np.float16(np.where(np.arange(64) % 9, 1, 8000))[None]
    nodes = "s = Mul(x, x)  m = ReduceMean(s, last)  r = Sqrt(m)  y = Div(x, r)"
    (y,) = run_fused(parse(f"(float16[1,N] x) => (float16[1,N] y) {{ {nodes} }}", last=LAST), x=x)
    np.testing.assert_allclose(y, x / np.sqrt(np.mean(np.float64(x) ** 2)), rtol=1e-3)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceLogSumExp"])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_counts_in_every_lane(op, axis):
    x = np.where(np.eye(38, 37), np.float32("nan"), normal(38, 37))
    model = parse(
        f"(float[N,M] x) => (float[?] y) {{ y = {op}<keepdims = 0>(x, axes) }}", axes=np.array([axis])
    )
    (y,) = run_fused(model, x=x if axis else np.ascontiguousarray(x.T))
    assert np.isnan(y).tolist() == [True] * 37 + [False]


def test_log_sum_exp_at_its_limits():
    inf, nan = np.inf, np.nan
    x = np.float32([[inf, 1e30], [inf, -inf], [-inf, -inf], [inf, nan], [-inf, 3], [1e30, -1e30]])
    model = parse("(float[N,M] x) => (float[N] y) { y = ReduceLogSumExp<keepdims = 0>(x, last) }", last=LAST)
    np.testing.assert_array_equal(*run_fused(model, x=x), np.float32([inf, inf, -inf, nan, 3, 1e30]))


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "Softmax<axis = 1>(x)"),
        (11, "LogSoftmax<axis = 1>(x)"),
        (13, "Softmax<axis = 1>(x)"),
        (7, "ReduceMean<axes = [0, 2], keepdims = 0>(x)"),
        (11, "ReduceSum<axes = [-2]>(x)"),
        (13, "ReduceL2(x)"),
        (18, "GroupNormalization<num_groups = 2>(x, pair, pair)"),
        (20, "SimplifiedLayerNormalization<axis = -1, epsilon = 0.01, stash_type = 1>(x, g)"),
        (20, "com.microsoft.SkipLayerNormalization<epsilon = 0.01>(x, x, g, g, g)"),
        (20, "com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.01>(x, x, g, g)"),
    ],
)
def test_old_versions_and_onnxruntimes_own(opset, node):
    model = parse(f"(float[2,4,N] x) => (float[] y) {{ y = {node} }}", opset, g=normal(5), pair=normal(2))
    kernel = kernel_of(model)
    assert check(kernel, runners(library_of([kernel]), kernel))
    if "Group" not in node:  # onnxruntime has dropped that version
        assert_runs_like_original(model, {"x": normal(2, 4, 5)})


def test_outputs_may_be_left_out():
    node = 'y, "", "", sum = com.microsoft.SkipLayerNormalization(x, skip, g)'
    model = parse(
        f"(float[B,T,8] x, float[B,T,8] skip) => (float[B,T,8] y, float[B,T,8] sum) {{ {node} }}", g=normal(8)
    )
    assert_runs_like_original(model, {"x": normal(2, 3, 8), "skip": normal(2, 3, 8, seed=1)})


@pytest.mark.parametrize(("shape", "axis"), [((3, 3_000_000), 1), ((500, 4000), 1), ((200_000, 24), 0)])
def test_sums_are_as_accurate_as_the_hosts_and_ignore_the_threads(shape, axis):
    model = parse("(float[N,M] x) => (float[?,?] y) { y = ReduceSum(x, axes) }", axes=np.array([axis]))
    x, fused = abs(normal(*shape)), rewritten(model, fuse_all=True)[0]
    one, many = (kernel_session(fused, threads=threads).run(None, {"x": x})[0] for threads in (1, 3))
    assert_same_bits(one, many)
    exact = x.sum(axis, np.float64, keepdims=True)
    assert abs(one - exact).mean() <= abs(host_session(model).run(None, {"x": x})[0] - exact).mean()
