import onnx
import onnx_graphsurgeon
import pytest

from onnxfuse import OnnxfuseError
from onnxfuse.format import groups
from tests.support.models import normal, parse, rewritten
from tests.support.running import assert_same_bits, host_session, kernel_session

GRAPH = "(float[N,1] x) => (float[N,1] y) <float e = {0.001}> { a = Add(x, e)  b = Exp(x)  y = Div(b, a) }"


def kernel_names(graph, **how):
    return [node.op_type for node in groups.calls(rewritten(parse(graph, **how))[0])]


def test_hash_is_part_of_the_format():
    assert kernel_names(GRAPH) == ["FusionGroup_a15e74159d846654"]


def test_hash_ignores_names_and_node_order():
    other = (
        "(float[K,1] p) => (float[K,1] q) <float c = {0.001}> { s = Exp(p)  r = Add(p, c)  q = Div(s, r) }"
    )
    assert kernel_names(other) == kernel_names(GRAPH)


@pytest.mark.parametrize(
    ("old", "new"), [("0.001", "0.0010001"), ("N,1", "N,M,1"), ("Div(b, a)", "Div(a, b)")]
)
def test_hash_covers_what_a_kernel_assumes(old, new):
    assert kernel_names(GRAPH.replace(old, new)) != kernel_names(GRAPH)


def test_equal_layers_share_a_kernel():
    layers = "  ".join(
        f"a{k} = Mul(v{k}, w{k})  b{k} = Tanh(a{k})  v{k + 1} = Hardmax(b{k})" for k in range(3)
    )
    weights = {f"w{k}": normal(8, seed=k) for k in range(3)}
    fused, _ = rewritten(parse(f"(float[N,8] v0) => (float[N,8] v3) {{ {layers} }}", **weights))
    assert (len(groups.calls(fused)), len(fused.functions)) == (3, 1)


def test_fused_model_is_valid_and_runs_without_its_library():
    model = parse(GRAPH, opset=13, ir_version=7)
    fused, _ = rewritten(model)
    onnx.checker.check_model(fused, full_check=True)
    assert (fused.ir_version, fused.opset_import[0].version) == (8, 13)
    feeds = {"x": normal(5, 1)}
    assert_same_bits(host_session(fused).run(None, feeds), host_session(model).run(None, feeds))


def test_fused_model_survives_graphsurgeon():
    fused, _ = rewritten(parse(GRAPH))
    back = onnx_graphsurgeon.export_onnx(onnx_graphsurgeon.import_onnx(fused).cleanup().toposort())
    assert groups.stored(back) == groups.stored(fused)
    assert kernel_session(back).run(None, {"x": normal(5, 1)})[0].shape == (5, 1)


def test_changed_body_is_noticed():
    fused, _ = rewritten(parse(GRAPH))
    fused.functions[0].node[-1].op_type = "Mul"
    with pytest.raises(OnnxfuseError, match="changed the body"):
        groups.stored(fused)


def test_dropped_body_is_noticed():
    fused, _ = rewritten(parse(GRAPH))
    del fused.functions[:]
    with pytest.raises(OnnxfuseError, match="dropped the body"):
        groups.stored(fused)


def test_later_format_is_refused():
    fused, _ = rewritten(parse(GRAPH))
    fused.opset_import[-1].version = groups.VERSION + 1
    with pytest.raises(OnnxfuseError, match="newer onnxfuse"):
        groups.stored(fused)
