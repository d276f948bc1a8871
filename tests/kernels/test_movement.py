import numpy as np
import pytest

import onnxfuse
from tests.support.models import grouped_ops, normal, parse
from tests.support.running import assert_runs_like_original, assert_same_bits, run_fused


def ints(*numbers):
    return np.array(numbers, np.int64)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [0, 2]>(x)"),
        (9, "y = Pad<pads = [0, 1, 2, 0, -1, 1], value = 2.5>(x)"),
        (11, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
        (11, "a, y = Split<axis = -2>(x)"),
        (11, "u = Unsqueeze<axes = [0, -1]>(x)  y = Squeeze<axes = [0]>(u)"),
        (7, "y = Upsample<scales = [1.0, 2.0, 3.0]>(x)"),
        (10, "y = Resize(x, scales)"),
        (8, "y = Reshape(x, shape)"),
    ],
)
def test_old_versions(opset, nodes):
    model = parse(
        f"(float[A,4,N] x) => (float[] y) {{ {nodes} }}",
        opset,
        scales=np.float32([1, 2, 2]),
        shape=ints(0, -1),
    )
    assert_runs_like_original(model, {"x": normal(2, 4, 5)})


def test_slice_takes_its_bounds_at_run_time():
    model = parse(
        "(float[N] x, int64[1] a, int64[1] b, int64[1] s) => (float[?] y) { y = Slice(x, a, b, , s) }"
    )
    bounds = [
        (a, b, s)
        for a in (-9, -2, 0, 3, 9)
        for b in (-(2**63), -1, 0, 4, 99)
        for s in (1, 2, -1, -3, 2**63 - 1)
    ]
    assert_runs_like_original(
        model,
        *({"x": normal(n), "a": ints(a), "b": ints(b), "s": ints(s)} for a, b, s in bounds for n in (0, 6)),
    )


def test_backward_slice_of_nothing():
    model = parse(
        "(float[N] x) => (float[?] y) { y = Slice(x, a, b, a, s) }", a=ints(0), b=ints(-9), s=ints(-1)
    )
    assert_runs_like_original(model, {"x": normal(0)}, {"x": normal(3)})


def test_slice_of_one_element_broadcasts():
    model = parse(
        "(float[N] x, float[M] z) => (float[?] y) { s = Slice(x, a, b)  y = Add(s, z) }",
        a=ints(2),
        b=ints(40),
    )
    assert_runs_like_original(model, {"x": normal(3), "z": normal(50)}, {"x": normal(52), "z": normal(38)})


def test_join_of_one_element_broadcasts():
    model = parse(
        "(float[A] a, float[B] b, float[M] z) => (float[?] y) { c = Concat<axis = 0>(a, b)  y = Add(c, z) }"
    )
    sizes = [(1, 0, 50), (0, 1, 50), (20, 30, 50), (20, 30, 1), (0, 0, 1)]
    assert_runs_like_original(
        model, *({"a": normal(a), "b": normal(b, seed=1), "z": normal(m)} for a, b, m in sizes)
    )


def test_empty_part_of_a_join_may_have_other_sizes():
    model = parse("(float[A,B] past, float[C,D] new) => (float[?,?] y) { y = Concat<axis = 1>(past, new) }")
    assert_runs_like_original(model, {"past": normal(1, 0), "new": normal(2, 3)})


def test_reshape_that_no_strides_can_express():
    """The kernel is planned for a shape that splits the last axis."""
    nodes = "s = Add(x, b)  r = Reshape(s, shape)  y = Transpose(r)"
    model = parse(f"(float[N,12] x, float[12] b, int64[3] shape) => (float[?,?,?] y) {{ {nodes} }}")
    shapes = [ints(5, 3, 4), ints(4, 5, 3), ints(1, -1, 1), ints(0, 2, -1)]
    assert_runs_like_original(
        model, *({"x": normal(5, 12), "b": normal(12), "shape": shape} for shape in shapes)
    )


@pytest.mark.parametrize(
    ("allowzero", "asked", "shape"),
    [(1, [3, 0], (3, 0)), (1, [0, -1], (0, 12)), (0, [0, 12], (0, 12)), (0, [-1, 6], (0, 6))],
)
def test_reshape_of_nothing(allowzero, asked, shape):
    model = parse(
        f"(float[N,3,4] x, int64[2] s) => (float[?,?] y) {{ y = Reshape<allowzero = {allowzero}>(x, s) }}"
    )
    assert run_fused(model, x=normal(0, 3, 4), s=ints(*asked))[0].shape == shape


@pytest.mark.parametrize(
    ("node", "operand", "message"),
    [
        ("Reshape(x, k)", [5, 5], "12 elements do not fit a shape of 25"),
        ("Reshape(x, k)", [-1, -1], "2 sizes are left"),
        ("Reshape(x, k)", [2**62 + 3, 4], "too large"),
        ("Expand(x, k)", [3, 5], "sizes 4 and 5 do not broadcast"),
        ("Tile(x, k)", [2**40, 2**40], "too large"),
        ("Tile(x, k)", [-1, 1], "negative"),
        ("Gather(x, k)", [0, 3], "out of range"),
        ("Gather(x, k)", [-4, 0], "out of range"),
        ("Slice(x, k, k, , k)", [1, 0], "step is 0"),
    ],
)
def test_bad_operand_is_an_error_that_names_the_node(node, operand, message):
    model = parse(f"(float[N,M] x, int64[2] k) => (float[?,?] y) {{ y = {node} }}")
    with pytest.raises(Exception, match=f'node "y": .*{message}'):
        run_fused(model, x=normal(3, 4), k=ints(*operand))


def test_pass_for_one_output_skips_the_others_gather():
    model = parse(
        "(int64[K] x, int64[N] i, int64[N] j) => (int64[?] y, int64[?] z) { y = Gather(x, i)  n = Size(x)  z = Add(j, n) }"
    )
    y, z = onnxfuse.launch(model, [ints(5, 6, 7), ints(2, 0), ints(1, 2)])
    assert (y.tolist(), z.tolist()) == ([7, 5], [4, 5])
    y, z = onnxfuse.launch(model, [ints(5, 6, 7), ints(2, 0), ints(1, 2, 3)])
    assert (y.tolist(), z.tolist()) == ([7, 5], [4, 5, 6])


def test_border_is_not_computed_from():
    model = parse("(int32[N] a) => (int32[?] y) { q = Div(a, a)  y = Pad(q, pads) }", pads=ints(3, 40))
    assert_same_bits(run_fused(model, a=np.int32([4, 5]))[0], np.pad(np.int32([1, 1]), (3, 40)))


def test_movement_keeps_every_bit():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    model = parse("(float16[N,M] x) => (float16[?,?] y) { t = Transpose(x)  y = Concat<axis = 0>(t, x) }")
    assert run_fused(model, x=x)[0].tobytes() == np.concatenate([x.T, x]).tobytes()


def test_stencils_do_not_blow_up():
    step = "a{0} = Slice(v{0}, zero, minus)  b{0} = Slice(v{0}, one, end)  v{1} = Add(a{0}, b{0})"
    nodes = "  ".join(step.format(k, k + 1) for k in range(20))
    model = parse(
        f"(float[N] v0) => (float[?] v20) {{ {nodes} }}",
        zero=ints(0),
        minus=ints(-1),
        one=ints(1),
        end=ints(2**40),
    )
    assert len(grouped_ops(model)) == 1
    assert_runs_like_original(model, {"v0": normal(90)})


def test_division_by_zero_is_an_error_though_its_element_is_not_taken():
    model = parse(
        "(int32[N,M] x, int64[N,1] k) => (int32[N,1] y) { d = Div(x, x)  y = GatherElements<axis = 1>(d, k) }"
    )
    with pytest.raises(Exception, match="integer division by zero"):
        run_fused(model, x=np.int32([[1, 0]]), k=ints(0)[None])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_short_runs_are_cut_from_rows_of_any_length(dtype):
    model = parse(f"""({dtype}[N,M] x, int64[1] start, int64[1] end, int64[1] last) => ({dtype}[?,?] y) {{
        run = Slice(x, start, end, last)  y = Add(run, run) }}""")
    cuts = [(1, 3, 4), (0, 2, 6), (1, 5, 8), (0, 8, 16), (2, 4, 5), (1, 4, 6), (3, 9, 11)]
    feeds = (
        {"x": np.arange(301 * size).reshape(301, size).astype(dtype), "start": ints(a), "end": ints(b)}
        for a, b, size in cuts
    )
    assert_runs_like_original(model, *({**each, "last": ints(1)} for each in feeds))
