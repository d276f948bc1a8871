import onnx
import pytest

import onnxfuse
from onnxfuse import OnnxfuseError
from tests.support.models import grouped_ops, normal, parse, reasons, rewritten
from tests.support.running import assert_runs_like_original

GRAPH = "(float[N,4] x, float[M] d) => (float[N,4] y, float[M] z) { e = Exp(x)  y = acme.Outer<k = 0.5>(e)  z = acme.Inner<a = 2.0>(d) }"
HEAD = '<domain: "acme", opset_import: ["" : 20, "acme" : 1]>'


def with_functions(graph, *functions):
    model = parse(graph)
    model.functions.extend(onnx.parser.parse_function(f"{HEAD} {text}") for text in functions)
    return model


def test_groups_reach_through_calls_and_definitions_stay():
    model = with_functions(
        GRAPH,
        "Inner <a> (p) => (q) { n = Neg(p)  q = LeakyRelu<alpha: float = @a>(n) }",
        "Outer <k> (p) => (q) { i = acme.Inner<a: float = @k>(p)  q = Add(i, p) }",
    )
    fused = assert_runs_like_original(model, {"x": normal(3, 4), "d": normal(5)}, fuse_all=False)
    assert sorted(grouped_ops(model)) == [["Exp", "Neg", "LeakyRelu", "Add"], ["Neg", "LeakyRelu"]]
    assert list(map(onnx.printer.to_text, fused.functions[:2])) == list(
        map(onnx.printer.to_text, model.functions)
    )
    onnx.checker.check_model(fused, full_check=True)


@pytest.mark.parametrize("skipped", ["Flip", "y"])
def test_call_with_nothing_to_fuse_or_on_request_is_left(skipped):
    graph = "(float[4,4] x) => (float[4,4] y) { m = acme.Square(x)  y = acme.Flip(m) }"
    model = with_functions(graph, "Square (p) => (q) { q = MatMul(p, p) }", "Flip (p) => (q) { q = Neg(p) }")
    assert [node.op_type for node in rewritten(model, skip=[skipped])[0].graph.node] == ["Square", "Flip"]


def test_calls_that_multiply_are_not_written_out():
    doubling = [f"F{k + 1} (p) => (q) {{ h = acme.F{k}(p)  q = acme.F{k}(h) }}" for k in range(40)]
    model = with_functions(
        "(float[N] x) => (float[N] y) { y = acme.F40(x) }", "F0 (p) => (q) { q = Neg(p) }", *doubling
    )
    assert len(rewritten(model)[0].graph.node) == 1
    assert reasons(model) == {"y": "the model's calls, written out, would be more than 500,000 nodes"}


@pytest.mark.parametrize("called", ["Flip", "Outer"])
def test_call_that_is_left_for_an_opset_says_so(called):
    model = with_functions(
        f"(float[N] x) => (float[N] y) {{ y = acme.{called}(x) }}",
        "Flip (p) => (q) { q = Neg(p) }",
        "Outer (p) => (q) { q = acme.Flip(p) }",
    )
    model.functions[0].opset_import[0].version = 18
    reason = "the function 'Flip' has opset 18 of 'ai.onnx', and the model has 20"
    assert onnxfuse.explain(model, device="cpu")["left"] == [{"node": "y", "op": called, "reason": reason}]
    assert reasons(model, skip=["y"]) == {"y": "skipped on request"}
    with pytest.raises(OnnxfuseError, match=reason):
        onnxfuse.launch(model, [normal(3)])


def test_recursion_is_refused():
    with pytest.raises(OnnxfuseError, match="calls itself"):
        rewritten(
            with_functions("(float[N] x) => (float[N] y) { y = acme.F(x) }", "F (p) => (q) { q = acme.F(p) }")
        )
