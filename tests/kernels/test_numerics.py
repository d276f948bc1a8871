"""The promised numerics, on the inputs that have broken other optimisers."""

import ml_dtypes
import numpy as np
import pytest

from onnxfuse.checking.check import runners
from tests.support.models import kernel_of, normal, parse
from tests.support.running import assert_same_bits, host_session, library_of, run_fused

f32 = np.float32


def on_each_isa(graph, *inputs):
    kernel = kernel_of(graph)
    return [run(inputs)[0] for run in runners(library_of([kernel]), kernel)]


def test_arithmetic_equals_unfused_onnxruntime_bit_for_bit():
    model = parse("""(float[N] a, float[N] b) => (float[N] y) <float c = {0.3}> {
        p = Mul(a, b)  s = Add(p, a)  d = Div(s, c)  m = Abs(d)  r = Sqrt(m)  y = Sub(r, b) }""")
    feeds = {"a": normal(1001), "b": normal(1001, seed=1)}
    assert_same_bits(run_fused(model, **feeds)[0], host_session(model).run(None, feeds)[0])


def test_no_multiply_add_across_nodes():
    graph = "(float[N] a, float[N] b) => (float[N] y) { p = Mul(a, a)  q = Mul(b, b)  d = Sub(p, q)  y = Sqrt(d) }"
    for y in on_each_isa(graph, normal(100), normal(100)):
        assert not y.any()


def test_tiny_constant_is_kept():
    model = parse("(float[1] x) => (float[1] y) <float e = {1e-12}> { s = Add(x, e)  y = Log(s) }")
    assert run_fused(model, x=f32([0]))[0] == pytest.approx(-27.631021)


def test_cast_chains_are_not_collapsed():
    model = parse("""(float[3] x) => (bool[3] flag, float[3] y) {
        i = Cast<to = 6>(x)  flag = Cast<to = 9>(i)  h = Cast<to = 10>(x)  y = Cast<to = 1>(h) }""")
    x = f32([-0.7, 0.3, 1.5])
    flag, y = run_fused(model, x=x)
    assert flag.tolist() == [False, False, True]
    assert_same_bits(y, f32(np.float16(x)))


def test_halves_compute_in_float32():
    model = parse("(float16[2] x) => (float16[2] y) { s = Mul(x, x)  y = Sqrt(s) }")
    assert run_fused(model, x=np.float16([8000, -3]))[0].tolist() == [8000, 3]


@pytest.mark.parametrize(
    ("name", "number", "dtype"), [("float16", 10, np.float16), ("bfloat16", 16, ml_dtypes.bfloat16)]
)
@np.errstate(all="ignore")
def test_half_conversions_are_exact(name, number, dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    for y in on_each_isa(f"({name}[N] x) => (float[N] y) {{ y = Cast<to = 1>(x) }}", halves):
        assert_same_bits(y, f32(halves))
    ties = f32(halves)[:-1] / 2 + f32(halves)[1:] / 2
    x = np.concatenate(
        [ties, np.nextafter(ties, f32(0)), np.nextafter(ties, f32(np.inf)), f32([65519, 65520, 1e9])]
    )
    for y in on_each_isa(f"(float[N] x) => ({name}[N] y) {{ y = Cast<to = {number}>(x) }}", x):
        assert_same_bits(f32(y), f32(x.astype(dtype)))


def test_float64_to_half_rounds_once():
    x = np.float64([1 + 2**-11 + 2**-40, 1 + 2**-11, 1e300])
    for y in on_each_isa("(double[N] x) => (float16[N] y) { y = Cast<to = 10>(x) }", x):
        assert y.tolist() == [1 + 2**-10, 1, np.inf]


@pytest.mark.parametrize("dtype", ["float", "double"])
@pytest.mark.parametrize(("op", "function"), [("Floor", np.floor), ("Ceil", np.ceil), ("Round", np.rint)])
def test_rounding_keeps_signs_and_large_values(dtype, op, function):
    x = np.array([0, 0.3, 0.5, 1.5, 2.5, 2**23 - 0.5, 2**23 + 1, 2**52 + 1, np.inf, np.nan], dtype[0])
    for y in on_each_isa(f"({dtype}[N] x) => ({dtype}[N] y) {{ y = {op}(x) }}", np.concatenate([x, -x])):
        assert_same_bits(y, function(np.concatenate([x, -x])))


@pytest.mark.parametrize(
    ("opset", "nodes", "wanted"),
    [
        (13, 'y = Clip(x, "", one)', [-3, 0.5, 1]),
        (13, "y = Clip(x, two, one)", [1, 1, 1]),
        (7, "y = Clip<min = -1.0, max = 2.0>(x)", [-1, 0.5, 2]),
        (7, "y = Clip<max = 2.0>(x)", [-3, 0.5, 2]),
        (7, "y = Dropout<ratio = 0.5>(x)", [-3, 0.5, 3]),
        (13, "y = LeakyRelu<alpha = 0.0>(x)", [0, 0.5, 3]),
    ],
)
def test_optional_inputs_and_old_opsets(opset, nodes, wanted):
    model = parse(f"(float[3] x) => (float[3] y) <float one = {{1}}, float two = {{2}}> {{ {nodes} }}", opset)
    assert run_fused(model, x=f32([-3, 0.5, 3]))[0].tolist() == wanted


@pytest.mark.parametrize("node", ["Relu(x)", "Clip(x, a, b)", "Min(x, a)", "Max(a, x)", "Max(x, x)"])
def test_nan_survives_in_every_lane(node):
    graph = f"(float[3,37] x) => (float[3,37] y) <float a = {{0}}, float b = {{6}}> {{ y = {node} }}"
    for y in on_each_isa(graph, np.full((3, 37), np.nan, f32)):
        assert np.isnan(y).all()


@pytest.mark.parametrize("exponent", [2, 3, -1, 0, 0.5, -0.5, 5, -3, 1.5])
def test_pow_is_that_of_c(exponent):
    x = f32([-2, -0.0, 0, 4, -np.inf, np.inf, np.nan, 1, -1])
    with np.errstate(all="ignore"):
        wanted = f32(np.power(np.float64(x), np.full(len(x), exponent, float)))
    fixed = on_each_isa(f"(float[N] x) => (float[N] y) <float p = {{{exponent}}}> {{ y = Pow(x, p) }}", x)
    free = on_each_isa("(float[N] x, float p) => (float[N] y) { y = Pow(x, p) }", x, np.array(exponent, f32))
    for y in fixed + free:
        assert_same_bits(y, wanted)


def test_integer_pow_is_exact():
    model = parse(
        "(int64 x, int64 p) => (int64 y, int64 z) <int64 c = {39}> { y = Pow(x, p)  z = Pow(x, c) }"
    )
    assert run_fused(model, x=np.int64(3), p=np.int64(39)) == [3**39, 3**39]


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_integer_division(dtype):
    model = parse(f"""({dtype}[N] a, {dtype}[N] b) => ({dtype}[N] q, {dtype}[N] floored, {dtype}[N] truncated) {{
        q = Div(a, b)  floored = Mod(a, b)  truncated = Mod<fmod = 1>(a, b) }}""")
    least = np.iinfo(dtype).min
    results = run_fused(model, a=np.array([-7, 7, least], dtype), b=np.array([2, -2, -1], dtype))
    assert [result.tolist() for result in results] == [[-3, -3, least], [1, -1, 0], [-1, 1, 0]]
    with pytest.raises(Exception, match="integer division by zero"):
        run_fused(model, a=np.ones(70, dtype), b=np.arange(70, dtype=dtype)[::-1])


def test_untaken_branch_leaves_no_nan():
    model = parse(
        "(float[3] x) => (float[3] y) <float z = {0}> { c = Greater(x, z)  l = Log(x)  y = Where(c, l, z) }"
    )
    assert run_fused(model, x=f32([-1, 0, 1]))[0].tolist() == [0, 0, 0]


def test_where_keeps_negative_zero():
    model = parse("(bool[1] c, float[1] x) => (float[1] y) { y = Where(c, x, x) }")
    assert np.signbit(run_fused(model, c=np.array([True]), x=f32([-0.0]))[0]).all()


@pytest.mark.parametrize(
    "node", ["Gelu(x)", "BiasGelu(x, b)", "FastGelu(x, b)", "FastGelu(x)", "QuickGelu(x)"]
)
def test_onnxruntimes_own_activations(node):
    model = parse(f"(float[3,50] x, float[50] b) => (float[3,50] y) {{ y = com.microsoft.{node} }}")
    feeds = {"x": 3 * normal(3, 50), "b": normal(50)}
    np.testing.assert_allclose(
        run_fused(model, **feeds)[0], host_session(model).run(None, feeds)[0], atol=2e-6, rtol=2e-6
    )
