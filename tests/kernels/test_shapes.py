"""Sizes are a kernel's arguments: nothing that a model declares about them is relied on."""

import itertools

import numpy as np
import pytest

from onnxfuse.checking.check import runners
from tests.support.models import kernel_of, normal, parse, rewritten
from tests.support.running import (
    assert_runs_like_original,
    assert_same_bits,
    kernel_session,
    library_of,
    run_fused,
)

SUM = "(float[N,8] a, float[N,8] b) => (float[N,8] y) { total = Add(a, b)  y = Relu(total) }"


def test_equal_names_may_broadcast():
    a, b = normal(3, 8), normal(1, 8)
    assert_same_bits(run_fused(parse(SUM), a=a, b=b)[0], np.maximum(a + b, 0))


def test_misfit_names_the_original_node():
    with pytest.raises(Exception, match='node "total": sizes 3 and 2 do not broadcast'):
        run_fused(parse(SUM), a=normal(3, 8), b=normal(2, 8))


def test_every_broadcast_of_three_axes():
    kernel = kernel_of(
        "(float[A,B,C] a, float[A,B,1] b, float[C] c) => (float[A,B,C] y) { s = Sub(a, b)  y = Mul(s, c) }"
    )
    library = library_of([kernel])
    for sizes in (3, 5, 70), (40, 150, 3), (300, 2, 2), (2, 3, 1500):
        for keep in itertools.product([False, True], repeat=7):
            picked = [size if kept else 1 for size, kept in zip(sizes * 2 + sizes[2:], keep, strict=True)]
            a, b, c = normal(*picked[:3]), normal(*picked[3:6], seed=1), normal(picked[6])
            for run in runners(library, kernel):
                assert_same_bits(run([a, b, c])[0], (a - b) * c)


@pytest.mark.parametrize("shape", [[], [4], [4, 1], [2, 1, 1]])
def test_scale_follows_onnx_broadcasting(shape):
    model = parse(
        "(float[2,4,4] x) => (float[2,4,4] y) { s = Mul(x, gamma)  y = Neg(s) }", gamma=normal(*shape)
    )
    assert_runs_like_original(model, {"x": normal(2, 4, 4)})


def test_batch_normalization_scales_the_second_axis():
    weights = {name: abs(normal(4, seed=seed)) for seed, name in enumerate(["s", "b", "m", "v"])}
    model = parse(
        "(float[N,4,H,W] x) => (float[N,4,H,W] y) { y = BatchNormalization(x, s, b, m, v) }", **weights
    )
    assert_runs_like_original(
        model, {"x": normal(4, 4, 4, 4)}, {"x": normal(2, 4, 30, 7)}, {"x": normal(9, 4, 1, 1)}
    )


@pytest.mark.parametrize(("a", "b"), [((0, 8), (0, 8)), ((0, 8), (1, 8)), ((1, 8), (1, 8))])
def test_empty_tensors(a, b):
    assert_runs_like_original(parse(SUM), {"a": normal(*a), "b": normal(*b)})


def test_scalars():
    assert run_fused(parse("(float x) => (float y) { n = Neg(x)  y = Abs(n) }"), x=np.float32(2)) == [2]


def test_outputs_that_turn_out_to_differ_in_shape():
    model = parse("(float[N] a, float[N] b) => (float[?] s, float[?] y) { s = Exp(a)  y = Add(s, b) }")
    sizes = [(5, 5), (1, 5000), (5000, 1), (1, 0), (0, 1)]
    assert_runs_like_original(model, *({"a": normal(a), "b": normal(b)} for a, b in sizes))


def test_pass_for_one_output_ignores_the_others_divisor():
    model = parse("(int32[N] a, int32[N] b) => (int32[?] s, int32[?] y) { s = Neg(a)  y = Div(s, b) }")
    assert_runs_like_original(model, {"a": np.int32([8]), "b": np.int32([1, 2, 3])})


@pytest.mark.parametrize("order", [[0, 2, 1, 3], [0, 3, 2, 1]])
def test_residual_after_merged_axes_needs_no_copy_and_may_broadcast(order):
    nodes = f"t = Transpose<perm = {order}>(x)  r = Reshape(t, merged)  s = Add(r, b)  y = Mul(s, b)"
    graph = f"(float[N2,N6,N6,N6] x, float[N2,N6,N36] b) => (float[?,?,?] y) {{ {nodes} }}"
    kernel = kernel_of(parse(graph, merged=np.array([0, 0, -1])))
    assert sum(0 not in nest.sizes for nest in kernel.nests) == 1
    shapes = {
        (2, 5, 5, 5): [(2, 5, 25), (1, 1, 25), (2, 5, 1), (1, 1, 1)],
        (1, 4, 4, 4): [(3, 4, 16), (0, 4, 16), (3, 1, 1)],
        (3, 1, 1, 1): [(3, 7, 40), (1, 1, 1)],
    }
    for run in runners(library_of([kernel]), kernel):
        for x, b in ((normal(*own), normal(*other)) for own in shapes for other in shapes[own]):
            assert_same_bits(run([x, b])[0], (x.transpose(order).reshape(*x.shape[:2], -1) + b) * b)


def test_clip_refuses_a_bound_of_many_elements():
    model = parse("(float[N] x, float[K] low) => (float[N] y) { y = Clip(x, low) }")
    with pytest.raises(Exception, match="must be one number"):
        run_fused(model, x=normal(3), low=normal(3))


def test_sample_shape_freezes_nothing():
    model = parse("(float[1,W] x) => (float[1,W] y) { e = Exp(x)  y = Add(e, x) }")
    session = kernel_session(rewritten(model, samples={"x": [1, 600]})[0])
    for x in normal(1, 146), normal(1, 1):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], np.exp(x) + x, atol=1e-6, rtol=1e-6)


def test_threads_do_not_change_the_bits():
    fused, _ = rewritten(
        parse("(float[C,T] x, float[C,1] a) => (float[C,T] y) { p = Mul(x, a)  y = Sin(p) }")
    )
    feeds = {"x": normal(37, 9001), "a": normal(37, 1)}
    one, many = (kernel_session(fused, threads=threads).run(None, feeds)[0] for threads in (1, 3))
    assert_same_bits(one, many)


def test_more_elements_than_an_int32_counts():
    model = parse("(uint8[N,1] a, uint8[M] b) => (uint8[N,M] y) { s = Add(a, b)  y = BitwiseNot(s) }")
    a, b = np.arange(2**16 + 1).astype(np.uint8)[:, None], np.arange(2**15 + 3).astype(np.uint8)
    (y,) = kernel_session(rewritten(model)[0]).run(None, {"a": a, "b": b})
    assert y.size > 2**31
    assert_same_bits(y[::4096], ~(a[::4096] + b))
    assert_same_bits(y[:, -1], ~(a[:, 0] + b[-1]))


@pytest.mark.parametrize("shape", [(1, 7_000_003), (1400, 5003), (110_000, 64)])
def test_results_too_large_for_the_cache(shape):
    kernel = kernel_of(
        "(float[N,M] x, float[N,1] a) => (float[N,M] y, float[N,M] z) { y = Mul(x, a)  z = Neg(y) }"
    )
    library, x, a = library_of([kernel]), np.resize(normal(1009), shape), normal(shape[0], 1)
    for isa in range(library.best_isa + 1):
        y, z = library.run(kernel, [x, a], isa, grain=100_000)
        assert np.array_equal(y, x * a) and np.array_equal(z, -y)
