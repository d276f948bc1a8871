import random
import time

import numpy as np
import onnx
import pytest

from onnxfuse.format.body import MAX_INPUTS, MAX_NODES
from tests.support.models import grouped_ops, normal, parse, reasons, rewritten
from tests.support.running import assert_runs_like_original, host_session


def square(nodes, outputs="y"):
    declared = ", ".join(f"float[4,4] {name}" for name in outputs.split())
    return parse(f"(float[4,4] x) => ({declared}) {{ {nodes} }}")


def test_diamond_is_one_group():
    assert grouped_ops(square("a = Exp(x)  b = Neg(a)  c = Abs(a)  y = Add(b, c)")) == [
        ["Exp", "Neg", "Abs", "Add"]
    ]


def test_group_never_swallows_a_cycle():
    assert grouped_ops(square("a = Exp(x)  m = MatMul(a, a)  y = Add(a, m)"), fuse_all=True) == [
        ["Exp"],
        ["Add"],
    ]


def test_groups_that_cross_stay_acyclic():
    model = square(
        "t = MatMul(x, x)  a = Exp(x)  b = Neg(t)  ma = MatMul(a, x)  mb = MatMul(b, x)  y = Add(a, mb)  z = Sub(b, ma)",
        "y z",
    )
    assert sorted(map(len, grouped_ops(model, fuse_all=True))) == [1, 1, 2]
    assert_runs_like_original(model, {"x": normal(4, 4)})


def test_node_waits_for_its_late_consumer():
    model = square("a = Exp(x)  m = MatMul(x, x)  n = MatMul(m, m)  y = Add(a, n)")
    assert grouped_ops(model, fuse_all=True) == [["Exp", "Add"]]


def test_siblings_share_their_read():
    assert grouped_ops(square("y = Exp(x)  z = Neg(x)", "y z")) == [["Exp", "Neg"]]


@pytest.mark.parametrize(("rows", "groups"), [(4, 1), (40_000, 2)])
def test_siblings_do_not_wait_for_each_others_large_inputs(rows, groups):
    model = parse(f"""(float[{rows},8] x, float[8,8] v, float[8,8] w) => (float[] y, float[] z) {{
        p = MatMul(x, v)  a = Sub(x, p)  y = Exp(a)  q = MatMul(x, w)  b = Sub(x, q)  z = Tanh(b) }}""")
    assert len(grouped_ops(model)) == groups


def test_siblings_of_other_shapes_stay_apart():
    model = parse(
        "(float[N] a, float[M] b, float s) => (float[N] y, float[M] z) { y = Mul(a, s)  z = Add(b, s) }"
    )
    assert grouped_ops(model, fuse_all=True) == [["Mul"], ["Add"]]


def test_every_intermediate_may_be_an_output():
    model = parse("""(float[3,8] x, float[8] b) => (float[3,8] y, float[8] e, float[3,8] s, float[3,8] y, float[8] b) {
        e = Exp(b)  s = Add(x, e)  y = Relu(s) }""")
    fused = assert_runs_like_original(model, {"x": normal(3, 8), "b": normal(8)})
    assert list(fused.graph.output) == list(model.graph.output)
    assert len(fused.graph.node) == 1


def test_unknown_op_is_left_and_the_rest_fused():
    model = parse("""(float[N] x) => (float[N] y) <float[N] c> {
        a = Exp(x)  b = Neg(a)  c = acme.Relu(b)  d = Abs(c)  y = Sqrt(d) }""")
    assert grouped_ops(model) == [["Exp", "Neg"], ["Abs", "Sqrt"]]


def test_refusals_have_reasons():
    model = parse("""(float[N] x, float[] u, double[N] d, string[N] s) => (float[N] a, float[] b, double[N] c, string[N] t) {
        a = Neg(x)  b = Neg(u)  c = Erf(d)  t = Identity(s) }""")
    assert reasons(model) == {
        "a": "a group would save nothing here",
        "b": "the type or rank of 'u' is unknown",
        "c": "a kernel would compute it no faster for this type",
        "t": "type string is not supported",
    }


def test_skip_takes_ops_and_nodes():
    model = square("a = Exp(x)  b = Neg(a)  c = Abs(b)  y = Sqrt(c)")
    assert grouped_ops(model, fuse_all=True, skip=["Neg", "y"]) == [["Exp"], ["Abs"]]


def test_lone_node_is_grouped_only_if_the_host_is_slow_at_it():
    assert grouped_ops(parse("(float[N,M] x) => (float[N,M] y) { y = Sin(x) }")) == [["Sin"]]
    assert grouped_ops(parse("(float[N,M] x) => (float[N,M] y) { y = Relu(x) }")) == []


def test_training_dropout_is_left():
    model = parse("(float[N] x, float r, bool t) => (float[N] y) { y = Dropout(x, r, t) }")
    assert reasons(model, fuse_all=True) == {"y": "it may be in training mode"}


@pytest.mark.parametrize("seed", range(30))
def test_random_dag_keeps_its_meaning(seed):
    rng = random.Random(seed)
    names, nodes = ["x"], []
    for number in range(40):
        op = rng.choice(["Add", "Sub", "Max", "MatMul", "Neg", "Transpose", "Tanh"])
        operands = rng.choices(names[-rng.choice([3, 40]) :], k=1 + (op in ("Add", "Sub", "Max", "MatMul")))
        nodes.append(f"v{number} = {op}({', '.join(operands)})")
        names.append(f"v{number}")
    model = square("  ".join(nodes), " ".join(sorted({*rng.sample(names[1:], 5), names[-1]})))
    fused, _ = rewritten(model, fuse_all=True)
    onnx.checker.check_model(fused, full_check=True)
    feeds = {"x": normal(4, 4) / 4}
    np.testing.assert_array_equal(host_session(fused).run(None, feeds), host_session(model).run(None, feeds))


def test_long_chain_is_cut_into_groups_in_linear_time():
    def seconds(count):
        chain = "  ".join(f"v{k + 1} = {['Neg', 'Abs'][k % 2]}(v{k})" for k in range(count))
        model = parse(f"(float[N] v0) => (float[N] v{count}) {{ {chain} }}")
        start = time.process_time()
        assert {len(ops) for ops in grouped_ops(model)} == {MAX_NODES}
        return time.process_time() - start

    assert seconds(313 * MAX_NODES) < 30 * seconds(32 * MAX_NODES)


def test_stacked_diamonds_do_not_blow_up():
    diamonds = "  ".join(f"a{k} = Neg(v{k})  b{k} = Abs(v{k})  v{k + 1} = Max(a{k}, b{k})" for k in range(64))
    model = parse(f"(float[N] v0) => (float[N] v64) {{ {diamonds} }}")
    assert len(assert_runs_like_original(model, {"v0": normal(50)}).graph.node) <= 4


def test_sum_of_too_many_inputs_is_left():
    names = [f"x{k}" for k in range(500)]
    model = parse(
        f"({', '.join(f'float[N] {n}' for n in names)}) => (float[N] y) {{ y = Sum({', '.join(names)}) }}"
    )
    assert f"{MAX_INPUTS} inputs" in reasons(model, fuse_all=True)["y"]


def test_lone_reduction_is_a_group_only_for_a_few_channels():
    graph = "(float[50000,{}] x) => (float[50000,1] y) <int64[1] last = {{-1}}> {{ y = ReduceSum(x, last) }}"
    assert [grouped_ops(parse(graph.format(n))) for n in (3, 7)] == [[["ReduceSum"]], []]


@pytest.mark.parametrize(
    "nodes", ["y = ReduceMax(x, second)", "t = Transpose<perm = [1, 2, 0]>(x)  y = ReduceMax(t, first)"]
)
def test_lone_reduction_of_a_middle_axis_stays_with_the_host(nodes):
    model = parse(
        f"(float[28,16,1000] x) => (float[] y) {{ {nodes} }}", first=np.array([0]), second=np.array([1])
    )
    assert grouped_ops(model) == []


def test_totals_that_share_a_read_and_are_joined_are_a_group():
    model = parse("""(float[B,C,H,W] x) => (float[B,2,H,W] y) <int64[1] channels = {1}> {
        a = ReduceMean(x, channels)  m = ReduceMax(x, channels)  y = Concat<axis = 1>(a, m) }""")
    assert grouped_ops(model) == [["ReduceMean", "ReduceMax", "Concat"]]


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Gather<axis = 1>(x, order)", "9000,3"),
        ("Concat<axis = 1>(x, x)", "9000,3"),
        ("Tile(x, repeats)", "90,100,3"),
        ("ReduceSum(x, middle)", "10,4096,5"),
    ],
)
def test_lone_op_is_a_group_where_the_host_goes_row_by_short_row(node, shape):
    constants = {"order": np.array([2, 1, 0]), "repeats": np.array([1, 1, 2]), "middle": np.array([1])}
    assert grouped_ops(parse(f"(float[{shape}] x) => (float[] y) {{ y = {node} }}", **constants))


def test_lone_op_that_the_host_is_slow_at_is_a_group():
    assert grouped_ops(parse("(float[N,M] x) => (float[N,M] y) { y = Elu(x) }")) == [["Elu"]]
