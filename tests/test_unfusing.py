import sys

import numpy as np
import onnx
import pytest

from onnxfuse import OnnxfuseError
from onnxfuse.format import groups
from onnxfuse.unfusing import unfuse
from tests.support.mixed_graphs import mixed_graph
from tests.support.models import normal, parse, rewritten
from tests.support.running import host_session

LAYERS = """(float[N,32] x) => (float[N,32] y) {
    half = Constant<value = float {0.5}>()
    [scale] a = Mul(x, half)  [squash] b = Tanh(a)  [mix] m = MatMul(b, w)
    [rescale] c = Mul(m, half)  [resquash] y = Tanh(c)
}"""
UNUSED = '<domain: "acme", opset_import: ["" : 20]> F (p) => (q) { q = Det(p) }'
X, W = normal(3, 32), normal(32, 32)


def saved(model, folder, **options):
    fused, _ = rewritten(model, fuse_all=True)
    onnx.save(fused, path := folder / "model.fused.onnx", **options)
    return path


def plain(model, folder):
    (path,) = unfuse(fused := saved(model, folder), None)
    assert b"ai.onnxfuse" in fused.read_bytes()
    assert b"ai.onnxfuse" not in path.read_bytes()
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def assert_same_results(one, other, **feeds):
    for a, b in zip(host_session(one).run(None, feeds), host_session(other).run(None, feeds), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_nodes_come_back_under_their_own_names(tmp_path):
    model = parse(LAYERS, w=W)
    unfused = plain(model, tmp_path)
    named = [[(n.name, n.op_type) for n in m.graph.node if n.op_type != "Constant"] for m in (unfused, model)]
    assert named[0] == named[1]
    assert (tmp_path / "model.unfused.onnx").exists()
    assert_same_results(unfused, model, x=X)


def test_every_other_field_stays(tmp_path):
    model = parse(LAYERS, w=W)
    model.doc_string, model.producer_name, model.graph.output[0].doc_string = "about", "us", "result"
    model.metadata_props.add(key="licence", value="none")
    model.functions.append(onnx.parser.parse_function(UNUSED))
    unfused, fused = plain(model, tmp_path), onnx.load(tmp_path / "model.fused.onnx")
    del fused.functions[1:], fused.opset_import[1:], fused.graph.node[:], unfused.graph.node[:]
    assert unfused == fused


def test_graph_comes_before_the_later_fields(tmp_path):
    """OpenVINO tells the format by a file's first fields."""
    model = parse(LAYERS, w=W)
    model.metadata_props.add(key="licence", value="none")
    content = unfuse(saved(model, tmp_path), None)[0].read_bytes()
    assert content.index(b"MatMul") < content.index(b"licence")


def test_groups_in_branches_and_copies_of_one_node(tmp_path):
    model = parse("""(float[N,32] x, bool c) => (float[N,32] y, float[N,32] z) {
        [size] s = Shape(x)  e = Exp(x)  r = Reshape(e, s)  m = MatMul(r, w)  n = Neg(m)  y = Reshape(n, s)
        z = If(c) <then_branch = yes () => (float[N,32] t) { u = Abs(m)  t = Sqrt(u) },
                   else_branch = no () => (float[N,32] f) { f = Sin(r) }>
    }""", w=W)  # fmt: skip
    unfused = plain(model, tmp_path)
    assert [node.name for node in unfused.graph.node if node.op_type == "Shape"] == ["size", "size_1"]
    for c in True, False:
        assert_same_results(unfused, model, x=X, c=np.array(c))


@pytest.mark.parametrize("seed", range(20))
def test_fusing_again_gives_the_same_kernels(seed, tmp_path):
    fused = saved(mixed_graph(seed), tmp_path)
    again, _ = rewritten(unfuse(fused, None)[0], fuse_all=True)
    assert groups.stored(again) == groups.stored(onnx.load(fused))


def test_external_weights_get_a_file_of_their_own(tmp_path):
    path = saved(parse(LAYERS, w=W), tmp_path, save_as_external_data=True, location="out.onnx.data")
    (folder := tmp_path / "elsewhere").mkdir()
    assert unfuse(path, folder / "out.onnx") == [folder / "out.onnx", folder / "out.onnx.data"]
    assert_same_results(onnx.load(folder / "out.onnx"), parse(LAYERS, w=W), x=X)
    for output in path, tmp_path / "out.onnx":
        with pytest.raises(OnnxfuseError, match="overwrite the original"):
            unfuse(path, output)


def test_model_without_groups_is_copied(tmp_path):
    onnx.save(
        model := parse("(float[4,4] x) => (float[4,4] y) { [only] y = MatMul(x, x) }"), tmp_path / "m.onnx"
    )
    assert unfuse(tmp_path / "m.onnx", None) == [tmp_path / "m.unfused.onnx"]
    assert onnx.printer.to_text(onnx.load(tmp_path / "m.unfused.onnx")) == onnx.printer.to_text(model)


def test_model_that_lost_its_bodies_is_refused(tmp_path):
    fused = onnx.load(path := saved(parse(LAYERS, w=W), tmp_path))
    del fused.functions[:]
    onnx.save(fused, path)
    with pytest.raises(OnnxfuseError, match="another tool dropped the body"):
        unfuse(path, None)
    assert list(tmp_path.iterdir()) == [path]


def test_openvino_runs_the_result(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino.tools.ovc", None)  # importing it sends telemetry
    openvino = pytest.importorskip("openvino")
    model = parse(LAYERS, w=W)
    model.functions.append(onnx.parser.parse_function(UNUSED))
    (path,) = unfuse(saved(model, tmp_path), None)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(X)[0], np.tanh(np.tanh(X / 2) @ W / 2), atol=1e-5)
