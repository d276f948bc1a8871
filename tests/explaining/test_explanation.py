import numpy as np
import pytest

import onnxfuse
from onnxfuse.explaining.explanation import COMPUTE_BOUND, LEFT_EARLIER
from tests.support.models import normal, parse

LAYERS = parse(
    """(float[N,8] x) => (float[N,64] y) {
        a = Exp(x)  b = Neg(a)  c = MatMul(b, w)  d = Exp(c)  e = Neg(d)  f = CumSum(e, axis)  g = Abs(f)  y = Sqrt(g) }""",
    w=normal(8, 64),
    axis=np.int64(1),
)
SHAPES = {"x": [100, 8]}


def test_groups_of_one_kernel_each_have_their_own_shapes_and_bytes():
    first, second, _ = onnxfuse.explain(LAYERS, device="cpu", shapes=SHAPES)["groups"]
    assert first["kernel"] == second["kernel"]
    assert first["inputs"] == [{"name": "x", "id": "x0", "type": "float", "shape": [100, 8]}]
    assert second["steps"][0] == {
        "node": "d",
        "op": "Exp",
        "operands": ["x0"],
        "results": [{"id": "v1", "type": "float", "shape": [100, 64]}],
    }
    assert [(group["bytes_before"], group["bytes_after"]) for group in (first, second)] == [
        (4 * 3200, 2 * 3200),
        (4 * 25600, 2 * 25600),
    ]


def test_each_node_that_is_left_has_a_reason():
    explained = onnxfuse.explain(LAYERS, device="cpu", skip=["Abs", "y"])
    assert {left["node"]: left["reason"] for left in explained["left"]} == {
        "c": COMPUTE_BOUND,
        "f": "not an op that onnxfuse knows",
        "g": "skipped on request",
        "y": "skipped on request",
    }


def test_fused_model_is_explained_as_its_original_is(tmp_path):
    options = {"device": "cpu", "shapes": SHAPES}
    fused = onnxfuse.optimize(LAYERS, tmp_path / "out.onnx", check=False, skip=["g", "y"], **options)
    fused.library.unlink()
    original = onnxfuse.explain(LAYERS, skip=["g", "y"], **options)
    for left in original["left"][2:]:
        left["reason"] = LEFT_EARLIER
    assert onnxfuse.explain(fused.model, **options) == original


def test_respelling_is_shown():
    graph = """(float[1,8,H,W] x) => (float[1,8,H,W] y) <float zero = {0}, float three = {3}, float six = {6}> {
        c = Conv(x, w)  a = Add(c, three)  k = Clip(a, zero, six)  m = Mul(c, k)  y = Div(m, six) }"""
    explained = onnxfuse.explain(parse(graph, w=normal(8, 8, 1, 1)), device="cpu")
    assert [entry["op"] for entry in explained["respelt"]] == ["HardSigmoid", "Mul"]
    assert [entry["op"] for entry in explained["left"]] == ["Conv"]


@pytest.mark.parametrize("group", ["FusionGroup_2", "2", "g"])
def test_source_is_found_by_name_number_or_node(group):
    source = onnxfuse.explain(LAYERS, device="cpu", source=group)["source"]
    assert source.pop("group") == "FusionGroup_2"
    assert [key for key, code in source.items() if "sqrt" in code.lower()] == ["ir", "prologue", "c", "cuda"]


def test_nothing_is_compiled_and_only_the_page_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXFUSE_CACHE", str(tmp_path / "cache"))
    onnxfuse.explain(LAYERS, device="cuda", source="0", html=tmp_path / "page.html")
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]
