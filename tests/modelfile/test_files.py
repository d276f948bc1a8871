import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxfuse
from onnxfuse.modelfile import write
from tests.support.c_host import kernels_in
from tests.support.models import normal, parse
from tests.support.running import host_session


def weighted():
    graph = "(float[N,600] x) => (float[N,600] y) { p = Mul(x, w)  s = Add(p, small)  y = Tanh(s) }"
    return parse(graph, w=normal(600), small=np.array(0.5, np.float32))


def save_external(path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(weighted(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def assert_right(path):
    feeds = {"x": normal(3, 600)}
    wanted = host_session(weighted()).run(None, feeds)
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path.with_name("profile"))
    session = onnxfuse.session(path, options)
    np.testing.assert_allclose(session.run(None, feeds), wanted, atol=1e-6)
    assert kernels_in(session.end_profiling()) == 1


def test_external_weights_are_copied(tmp_path, monkeypatch):
    source = save_external(tmp_path / "source" / "m.onnx")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        result = onnxfuse.optimize(source, "out.onnx")
    shutil.rmtree(source.parent)
    assert result.report["files"] == ["out.onnx", result.library.name, "out.onnx.data"]
    assert (tmp_path / "out.onnx.data").stat().st_size == 2400
    assert_right(result.model)


def test_hub_cache_links_work(tmp_path):
    blobs = save_external(tmp_path / "blobs" / "m.onnx").parent
    (tmp_path / "snapshot").mkdir()
    for name in "m.onnx", "weights.bin":
        (tmp_path / "snapshot" / name).symlink_to((blobs / name).rename(blobs / f"hash-of-{name}"))
    assert_right(onnxfuse.optimize(tmp_path / "snapshot" / "m.onnx").model)


def test_weights_cannot_come_from_elsewhere(tmp_path):
    source = save_external(tmp_path / "source" / "m.onnx")
    weights = source.with_name("weights.bin")
    weights.symlink_to(weights.rename(tmp_path / "private"))
    with pytest.raises(onnxfuse.OnnxfuseError, match="outside the model's folder"):
        onnxfuse.optimize(source)


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda p: p.unlink(), "missing"), (lambda p: p.write_text("x"), "cut short")]
)
def test_damaged_weights_are_named(tmp_path, damage, cause):
    source = save_external(tmp_path / "m.onnx")
    damage(tmp_path / "weights.bin")
    with pytest.raises(onnxfuse.OnnxfuseError, match=f"'weights.bin' is {cause}"):
        onnxfuse.optimize(source)


def test_weights_too_large_for_protobuf_go_to_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "_MOST_INLINE", 1000)
    result = onnxfuse.optimize(weighted(), tmp_path / "out.onnx")
    assert result.model.stat().st_size < 2000
    assert_right(result.model)


@pytest.mark.parametrize("output", ["m.onnx", "weights.bin"])
def test_source_is_never_overwritten(tmp_path, output):
    with pytest.raises(onnxfuse.OnnxfuseError, match="would overwrite the original"):
        onnxfuse.optimize(save_external(tmp_path / "m.onnx"), tmp_path / output)


def test_what_is_not_rewritten_is_kept(tmp_path):
    model = weighted()
    model.doc_string, model.producer_name, model.model_version, model.graph.doc_string = "a", "b", 3, "c"
    helper.set_model_props(model, {"key": "value"})
    number = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    kinds = {
        "mapping": helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, number)),
        "sequence": helper.make_sequence_type_proto(number),
        "text": helper.make_tensor_type_proto(TensorProto.STRING, ["N"]),
    }
    model.graph.input.extend(helper.make_value_info(name, kind, "doc") for name, kind in kinds.items())
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(normal(2), "sparse"), numpy_helper.from_array(np.array([0, 3])), [5]
    )
    model.graph.sparse_initializer.append(sparse)
    node = helper.make_node("Own", ["sparse", *kinds], ["z"], "own", "doc", "acme", held=sparse)
    model.graph.node.append(node)
    model.graph.output.append(helper.make_value_info("z", kinds["mapping"]))
    model.opset_import.append(helper.make_opsetid("acme", 1))
    model.functions.append(
        onnx.parser.parse_function('<domain: "acme", opset_import: ["" : 20]> F (a) => (b) { b = Neg(a) }')
    )

    fused = onnx.load(onnxfuse.optimize(model, tmp_path / "out.onnx").model)
    for field in "doc_string", "producer_name", "model_version", "metadata_props":
        assert getattr(fused, field) == getattr(model, field)
    for field in "doc_string", "name", "input", "output", "sparse_initializer":
        assert getattr(fused.graph, field) == getattr(model.graph, field)
    assert (len(fused.graph.node), fused.graph.node[-1]) == (2, node)
    assert [n.op_type for n in fused.functions[0].node] == ["Neg"]


def test_same_input_gives_same_bytes_and_fusing_twice_changes_nothing(tmp_path):
    first = onnxfuse.optimize(weighted(), tmp_path / "a.onnx")
    for again in onnxfuse.optimize(weighted(), tmp_path / "b.onnx"), onnxfuse.optimize(first.model):
        assert again.model.read_bytes() == first.model.read_bytes()
        assert again.library.read_bytes() == first.library.read_bytes()
