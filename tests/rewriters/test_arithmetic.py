"""Shape arithmetic goes into the groups that need it, and views that cost nothing stay out."""

import numpy as np
import onnx
import pytest

from onnxfuse.format import groups
from tests.support.mixed_graphs import mixed_graph
from tests.support.models import grouped_ops, normal, parse, rewritten
from tests.support.running import assert_runs_like_original, host_session, kernel_session, library_for
from tools.subgraphs import workloads

INTS = {"zero": np.array(0), "one": np.array(1), "first": np.array([0]), "rest": np.array([-1])}
ROWS = "s = Shape(x)  n = Gather(s, zero)  u = Unsqueeze(n, first)  shape = Concat<axis = 0>(u, rest)"


def nodes_left(model, *feeds, **options):
    fused = assert_runs_like_original(model, *feeds, fuse_all=False, **options)
    return ["group" if groups.is_group(node) else node.op_type for node in fused.graph.node]


@pytest.mark.parametrize("workload", workloads(), ids=lambda workload: workload.name)
def test_each_workload_is_one_node(workload):
    feeds = workload.feeds("small")
    tolerance = 1e-2 if any(array.dtype == np.float16 for array in feeds.values()) else 1e-5
    assert nodes_left(workload.model, feeds, tolerance=tolerance) == ["group"]


def test_each_group_gets_its_own_copy():
    model = parse(
        f"""(float[N,M,4] x, float[K,K] w) => (float[?,?] y) {{ {ROWS}
        e = Exp(x)  m = Neg(e)  r = Reshape(m, shape)  p = MatMul(r, w)  q = Reshape(p, shape)  a = Abs(q)  y = Sqrt(a) }}""",
        **INTS,
    )
    assert sorted(nodes_left(model, {"x": normal(3, 2, 4), "w": normal(8, 8)})) == [
        "MatMul",
        "Shape",
        "group",
        "group",
    ]


def test_shape_of_an_intermediate_does_not_store_it():
    model = parse(
        f"(float[N,M,4] v) => (float[?,?] y) {{ x = Exp(v)  {ROWS}  r = Reshape(x, shape)  y = Neg(r) }}",
        **INTS,
    )
    (node,) = assert_runs_like_original(model, {"v": normal(3, 2, 4)}, fuse_all=False).graph.node
    assert node.output == ["y"]


def test_fixed_size_is_folded():
    model = parse(
        "(float[N,64] x) => (float[?,?] y) { s = Shape(x)  n = Gather(s, one)  f = Cast<to = 1>(n)  r = Sqrt(f)  d = Div(x, r)  y = Neg(d) }",
        **INTS,
    )
    assert grouped_ops(model) == [["Div", "Neg"]]


def test_shape_that_depends_on_elements_waits_for_them():
    model = parse(
        "(int64[N] x) => (int64[?,?] y) { a = Abs(x)  n = ReduceMax<keepdims = 0>(a)  r = Range(zero, n, one)  c = Unsqueeze(a, rest)  y = Add(c, r) }",
        **INTS,
    )
    assert nodes_left(model, {"x": np.array([3, -7, 2])}) == ["group", "group"]


def test_view_of_an_input_is_not_copied():
    model = parse(
        "(float[N,M,4] x, float[K,K] w) => (float[?,?] y, float[?,?] z) { f = Flatten(x)  z = MatMul(f, w)  e = Exp(f)  y = Neg(e) }"
    )
    assert sorted(nodes_left(model, {"x": normal(3, 2, 4), "w": normal(8, 8)})) == [
        "Flatten",
        "MatMul",
        "group",
    ]


def test_view_of_an_output_is_not_copied():
    model = parse(
        "(float[N,M,4] x, float[K,K] w) => (float[?,?,?] y, float[?,?] z) { e = Exp(x)  y = Neg(e)  f = Flatten(y)  z = MatMul(f, w) }"
    )
    assert nodes_left(model, {"x": normal(3, 2, 4), "w": normal(8, 8)}) == ["group", "Flatten", "MatMul"]


def test_views_alone_are_no_group():
    assert (
        grouped_ops(
            parse("(float[N,M] x) => (float[?,?] y) { u = Unsqueeze(x, first)  y = Flatten(u) }", **INTS)
        )
        == []
    )


@pytest.mark.parametrize("skipped", [[], ["Neg", "Reshape", "Concat"], ["Transpose", "Add", "Gather"]])
def test_mixed_graphs_keep_their_meaning_wherever_they_are_cut(skipped):
    pairs = []
    for seed in range(40):
        model = mixed_graph(
            seed + 100 * len(skipped), [onnx.TensorProto.FLOAT], [["Add", "Neg", "Max", "Abs"]], 23
        )
        feeds = {}
        for value in model.graph.input:
            tensor = value.type.tensor_type
            shape = [dim.dim_value or int(dim.dim_param[1:]) for dim in tensor.shape.dim]
            feeds[value.name] = (normal(*shape) / 6 + 0.6).astype(
                onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            )
        try:
            wanted = host_session(model).run(None, feeds)
        except Exception:  # onnxruntime lacks some ops for some types, and some ways to pad
            continue
        fused, _ = rewritten(model, skip=skipped, fuse_all=seed % 2)
        pairs += [(fused, feeds, wanted)] if groups.calls(fused) else []
    assert len(pairs) > 15
    library = library_for(*(fused for fused, _, _ in pairs))
    for fused, feeds, wanted in pairs:
        for session in kernel_session(fused, library.path), host_session(fused):
            for actual, original in zip(session.run(None, feeds), wanted, strict=True):
                np.testing.assert_allclose(actual, original, rtol=2e-3, atol=2e-3, strict=True)
