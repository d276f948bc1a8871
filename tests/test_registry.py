import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse import OnnxfuseError, registry
from onnxfuse.registry import register_op
from tests.support.models import grouped_ops, normal, parse, rewritten
from tests.support.running import host_session, kernel_session

X = normal(5, 24)
SCALE = "Scale <k: float = 2.0> (x) => (y) { c = Constant<value_float: float = @k>()  y = Mul(x, c) }"


@pytest.fixture(autouse=True)
def no_ops(monkeypatch):
    monkeypatch.setattr(registry, "_definitions", {})


def register(text, opset=20):
    return register_op(f'<domain: "acme", opset_import: ["" : {opset}, "acme" : 1]> {text}')


def calling(nodes, **options):
    return parse(f"(float[N,24] x) => (float[N,M] y) {{ {nodes} }}", **options)


def assert_gives(model, wanted):
    """In a kernel under onnxruntime, in the fallback, and through `launch`."""
    fused, _ = rewritten(model, fuse_all=True)
    onnx.checker.check_model(fused, full_check=True)
    results = [session.run(None, {"x": X}) for session in (kernel_session(fused), host_session(fused))]
    for (y,) in [*results, onnxfuse.launch(model, [X])]:
        np.testing.assert_allclose(y, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("ir_version", [3, 7, 10])
def test_optimize_fuses_calls_and_compares_with_the_original(ir_version, tmp_path):
    register(SCALE)
    model = calling("s = acme.Scale(x)  y = Add(s, w)", opset=13, ir_version=ir_version, w=normal(24))
    if ir_version == 3:
        model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [24]))
    onnx.save(model, path := tmp_path / "m.onnx")
    result = onnxfuse.optimize(path, device="cpu")
    assert result.report["model_check"]["outcome"] == "passed"
    fused = onnx.load(result.model)
    assert [value.name for value in fused.graph.input] == ["x"]
    np.testing.assert_array_equal(
        kernel_session(fused, result.library).run(None, {"x": X})[0], X * 2 + normal(24)
    )
    with pytest.raises(OnnxfuseError, match="overwrite the original"):
        onnxfuse.optimize(path, path, device="cpu")


def test_ops_call_ops_and_pass_attributes_on():
    register("Outer <a> (x) => (y) { s = acme.Scale<k: float = @a>(x)  t = Tanh(s)  y = acme.Scale(t) }")
    register(SCALE)
    model = calling("y = acme.Outer<a = 0.5>(x)")
    assert grouped_ops(model) == [["Mul", "Tanh", "Mul"]]
    assert_gives(model, np.tanh(X * 0.5) * 2)


def test_call_may_leave_out_results_and_optional_attributes():
    register("Pair <a> (x) => (y, z) { y = LeakyRelu<alpha: float = @a>(x)  z = Exp(y) }")
    assert_gives(calling("y = acme.Pair(x)"), np.where(X > 0, X, X * 0.01))
    assert_gives(calling('"", y = acme.Pair<a = 1.0>(x)'), np.exp(X))


def test_onnxscript_function_brings_those_that_it_calls():
    onnxscript = pytest.importorskip("onnxscript")
    op, acme = onnxscript.opset18, onnxscript.values.Opset("acme", 1)

    @onnxscript.script(acme)
    def Squash(x, k: float = 2.0):
        return op.Tanh(x * k)

    @register_op
    @onnxscript.script(acme)
    def Gate(x, k: float):
        return op.Abs(x) * Squash(x, k=k) + 1.0

    assert_gives(calling("y = acme.Gate<k = 3.0>(x)"), abs(X) * np.tanh(X * 3) + 1)


@pytest.mark.parametrize("opset", [11, 14, 18, 21])
@pytest.mark.parametrize(
    ("written", "mean"),
    [
        (13, "m = ReduceMean<axes = [1]>(r)"),
        (18, "a = Constant<value_ints = [1]>()  m = ReduceMean(r, a)"),
    ],
)
def test_function_takes_the_models_opset(written, mean, opset):
    register(f"Centre (x) => (y) {{ r = Relu(x)  {mean}  y = Sub(x, m) }}", written)
    assert_gives(calling("y = acme.Centre(x)", opset=opset), X - np.maximum(X, 0).mean(1, keepdims=True))


def test_later_definition_replaces_an_earlier_one():
    model = calling("y = acme.Scale(x)")
    for k in 2, 3:
        register(SCALE.replace("2.0", f"{k}.0"))
        np.testing.assert_array_equal(onnxfuse.launch(model, [X])[0], X * k)


def test_models_own_definition_wins():
    model = calling("y = acme.Scale(x)")
    model.functions.append(onnx.parser.parse_function(register(SCALE).replace("2.0", "5.0")))
    assert_gives(model, X * 5)


def test_op_that_cannot_fuse_still_runs():
    register("Gram (x) => (y) { y = Gemm<transB = 1>(x, x) }")
    (y,) = host_session(rewritten(calling("y = acme.Gram(x)"))[0]).run(None, {"x": X})
    np.testing.assert_allclose(y, X @ X.T, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("F (x) => (y) { y = Neg(x }", "text is not valid.*line"),
        ("F (x) => (y) { y = Neg(z) }", "'F' is not valid.*'z'"),
        ("F (x) => (y) { y = Nag(x) }", "'F' is not valid.*Nag"),
        ("F (x) => (y) { z = Neg(x) }", "no node computes its result 'y'"),
        ("F (x) => (y) { y = Elu<alpha: float = @a>(x) }", "does not declare the attribute 'a'"),
    ],
)
def test_bad_function_is_refused_in_one_line(function, cause):
    with pytest.raises(OnnxfuseError, match=cause) as raised:
        register(function)
    assert "\n" not in str(raised.value)
    assert not registry.state()


def test_function_needs_a_domain_and_a_known_form():
    with pytest.raises(OnnxfuseError, match="domain of your own"):
        register_op('<opset_import: ["" : 20]> F (x) => (y) { y = Neg(x) }')
    with pytest.raises(TypeError, match="not function"):
        register_op(lambda x: x)


@pytest.mark.parametrize(
    ("call", "opset", "cause"),
    [
        ("acme.Scale(x, x)", 20, "'acme.Scale': the node 'y' has 2 inputs, and the function has 1"),
        ("acme.Scale<j = 1.0>(x)", 20, "attribute 'j', which the function does not declare"),
        ("acme.Scale<k = 1>(x)", 20, "needs the attribute 'k', of type float"),
        ("acme.Fill(x)", 20, "needs the attribute 'k', of type float"),
        ("acme.Smooth(x)", 17, "its Gelu cannot be converted from opset 20 .* write it for opset 17"),
        ("acme.Share(x)", 12, "its Softmax cannot be converted"),
        ("acme.Loop(x)", 20, "calls itself"),
    ],
)
def test_bad_call_is_refused_and_nothing_is_written(call, opset, cause, tmp_path):
    register(SCALE)
    register(SCALE.replace("Scale <k: float = 2.0>", "Fill <k>"))
    register("Smooth (x) => (y) { y = Gelu(x) }")
    register("Share (x) => (y) { y = Softmax<axis = 0>(x) }")
    register("Loop (x) => (y) { y = acme.Loop(x) }")
    with pytest.raises(OnnxfuseError, match=cause):
        onnxfuse.optimize(calling(f"y = {call}", opset=opset), tmp_path / "out.onnx", device="cpu")
    assert not list(tmp_path.iterdir())
