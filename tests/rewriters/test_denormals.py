import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.explaining.explanation import explain
from onnxfuse.modelfile.read import read
from onnxfuse.rewriters.choosing import Choices
from onnxfuse.summaries import optimised
from tests.support.models import normal, parse, rewritten

GRAPH = "(float[1,16,8,8] x) => (float[1,16,8,8] y) { y = Conv(x, w) }"
CLEAN = normal(16, 16, 1, 1) * (np.arange(16) % 2)[:, None, None].astype(np.float32)
CLEAN[0, 1] = 2.0**-126
DECAYED = np.where(CLEAN, CLEAN, np.float32(-1e-40))


def weights_of(model):
    held = [*model.graph.initializer, *(a.t for node in model.graph.node for a in node.attribute)]
    return onnx.numpy_helper.to_array(held[0])


@pytest.mark.parametrize("stored", ["inline", "external", "constant"])
def test_denormal_weights_become_zeros_in_the_fused_model_alone(stored, tmp_path):
    model, path = parse(GRAPH, w=DECAYED), tmp_path / "m.onnx"
    if stored == "constant":
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop())
        )
    if stored == "external":
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.tile(DECAYED, (2, 1, 1, 1)), "w"))
        model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 32
    onnx.save(model, path, save_as_external_data=stored == "external")
    result = onnxfuse.optimize(path, tmp_path / "fused.onnx", device="cpu")
    np.testing.assert_array_equal(weights_of(onnx.load(result.model))[:16], CLEAN, strict=True)
    np.testing.assert_array_equal(weights_of(onnx.load(path))[:16], DECAYED)
    assert result.report["model_check"]["outcome"] == "passed"
    assert ["denormal" in entry["reason"] for entry in result.report["left"]] == [True]
    assert "Respelt 1 node " in "".join(optimised(result.report))


@pytest.mark.parametrize("nodes", ["y = Conv(x, w, b)", "c = Conv(x, w)  y = Add(c, b)"])
def test_so_do_those_of_a_bias(nodes):
    shape = (16, 1, 1) if "Add" in nodes else (16,)
    model = parse(GRAPH.replace("y = Conv(x, w)", nodes), b=DECAYED[1].reshape(shape), w=CLEAN)
    np.testing.assert_array_equal(weights_of(rewritten(model)[0]), CLEAN[1].reshape(shape))


@pytest.mark.parametrize(
    ("graph", "weights", "choices"),
    [
        (GRAPH, DECAYED, {"skip": ["Conv"]}),
        (GRAPH, DECAYED, {"fuse_all": True}),
        (GRAPH, np.full_like(CLEAN, 1e-40), {}),
        (GRAPH.replace(" x)", " x, float[16,16,1,1] w)"), DECAYED, {}),
        ("(float[1,16,8,8] x) => (float[] y, float[] z) { y = Conv(x, w)  z = Sign(w) }", DECAYED, {}),
    ],
    ids=["skipped", "fuse-all", "nothing larger", "overridable", "read by another op"],
)
def test_weights_stay_where_denormals_may_count(graph, weights, choices):
    np.testing.assert_array_equal(weights_of(rewritten(parse(graph, w=weights), **choices)[0]), weights)


@pytest.mark.parametrize(("weights", "listed"), [(DECAYED, ["Conv"]), (CLEAN, [])])
def test_explain_lists_the_convolution(weights, listed):
    assert [
        entry["op"] for entry in explain(read(parse(GRAPH, w=weights)), Choices(), None)["respelt"]
    ] == listed
