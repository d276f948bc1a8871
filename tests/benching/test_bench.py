import itertools

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse import OnnxfuseError, registry, summaries, timing
from onnxfuse.benching import measure
from onnxfuse.pipeline import UNDONE
from onnxfuse.timing import Duel
from tests.support.models import normal, parse

pytestmark = pytest.mark.usefixtures("brief_timing")

LAYERS = parse(
    "(float[N,64] x) => (float[N,64] y) { a = Mul(x, g)  b = Abs(a)  c = MatMul(b, w)  d = Exp(c)  y = Neg(d) }",
    g=normal(64),
    w=normal(64, 64) / 64,
)


@pytest.fixture
def saved(tmp_path):
    def save(model, **how):
        onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "m.onnx", **how)
        return tmp_path / "m.onnx"

    return save


def test_duel_is_not_fooled_by_a_machine_that_slows_down(monkeypatch):
    clock, slowness = [0.0], itertools.count(100)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        return lambda: clock.__setitem__(0, clock[0] + seconds * next(slowness))

    result = timing.duel(taking(3), taking(1), 0, 200)
    assert (result.pairs, result.low, result.high) == (200, pytest.approx(3, 0.01), pytest.approx(3, 0.01))


def test_original_is_timed_whole_and_by_group_and_nothing_is_left(saved, tmp_path):
    path = saved(LAYERS, save_as_external_data=True, location="weights")
    times = onnxfuse.bench(path, device="cpu", threads=1, shapes={"x": [500, 64]})
    assert (times["provider"], times["threads"], times["inputs"]) == (
        "CPUExecutionProvider",
        1,
        {"x": [500, 64]},
    )
    assert [(group["ops"], group["calls"], group["alone"]["pairs"] > 0) for group in times["groups"]] == [
        (["Mul", "Abs"], 1, True),
        (["Exp", "Neg"], 1, True),
    ]
    assert {op: total["calls"] for op, total in times["profile_after"].items()} == {
        "FusionGroup": 2,
        "MatMul": 1,
    }
    spent = {op: total["ms"] for op, total in times["profile_before"].items()}
    assert times["limit"] == pytest.approx(sum(spent.values()) / spent["MatMul"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "weights"]


def test_fused_model_is_timed_against_its_plain_nodes(tmp_path):
    result = onnxfuse.optimize(LAYERS, tmp_path / "out.onnx", device="cpu", check=False)
    times = onnxfuse.bench(result.model)
    assert set(times["profile_before"]) == {"Mul", "Abs", "MatMul", "Exp", "Neg"}
    assert set(times["profile_after"]) == {"FusionGroup", "MatMul"}
    with pytest.raises(OnnxfuseError, match="is for the CPU"):
        onnxfuse.bench(result.model, device="cuda")
    result.library.unlink()
    with pytest.raises(OnnxfuseError, match=r"is missing.*onnxfuse build"):
        onnxfuse.bench(result.model)


def test_group_is_timed_on_the_values_that_reach_it(saved):
    """Ones would be out of range."""
    graph = "(float[1,N] x, int64[M] i) => (float[M,N] y) { g = Gather(x, i)  y = Neg(g) }"
    times = onnxfuse.bench(saved(parse(graph)), device="cpu", inputs={"i": np.zeros(9, np.int64)})
    assert [bool(group["alone"]) for group in times["groups"]] == [True]


def test_only_the_branch_that_runs_is_timed(saved):
    graph = """(float[N,64] x, bool c) => (float[N,64] y) { y = If(c) <
        then_branch = yes () => (float[N,64] b) { a = Exp(x)  b = Neg(a) },
        else_branch = no () => (float[N,64] e) { d = Neg(x)  e = Exp(d) }> }"""
    times = onnxfuse.bench(saved(parse(graph)), device="cpu", inputs={"c": True})
    assert {group["nodes"][0]: (group["calls"], bool(group["alone"])) for group in times["groups"]} == {
        "a": (1, True),
        "d": (0, False),
    }


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (["time_alone"], "no such type"),
        (
            ["time_alone", "real_operands"],
            "no such type (its operands were made up, as the real ones could not be read: no such type)",
        ),
    ],
)
def test_group_that_cannot_be_timed_says_why(broken, cause, saved, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("no such type\nand a long trace")

    for name in broken:
        monkeypatch.setattr(measure, name, fail)
    times = onnxfuse.bench(saved(LAYERS), device="cpu")
    assert [(group["alone"], group["failure"]) for group in times["groups"]] == [(None, cause)] * 2
    assert list(summaries.measured(times))[-1].endswith(f"and 1 like it could not be timed alone: {cause}")


def test_made_up_sizes_follow_given_ones_of_the_same_name(saved):
    graph = "(float[B,T] a, float[B,T] b, float[C,U] c) => (float[B,T] y, float[C,U] z) { y = Add(a, b)  z = Neg(c) }"
    times = onnxfuse.bench(saved(parse(graph)), device="cpu", shapes={"a": [3, 5]})
    assert times["inputs"] == {"a": [3, 5], "b": [3, 5], "c": [1, 128]}


def test_registered_op_is_explained_and_timed(saved, monkeypatch):
    monkeypatch.setattr(registry, "_definitions", {})
    onnxfuse.register_op(
        '<domain: "acme", opset_import: ["" : 20]> Flip (x) => (y) { e = Exp(x)  y = Neg(e) }'
    )
    path = saved(parse("(float[N,64] x) => (float[N,64] y) { y = acme.Flip(x) }"))
    assert [step["op"] for step in onnxfuse.explain(path)["groups"][0]["steps"]] == ["Exp", "Neg"]
    assert [group["ops"] for group in onnxfuse.bench(path, device="cpu")["groups"]] == [["Exp", "Neg"]]


def test_model_that_does_not_run_says_what_to_give_and_writes_nothing(tmp_path):
    model = parse("(float[N] x) => (float[7,9] y) <int64[2] s = {7,9}> { e = Exp(x)  y = Reshape(e, s) }")
    with pytest.raises(OnnxfuseError, match="give others with --shape or --input"):
        onnxfuse.optimize(model, tmp_path / "out.onnx", device="cpu", bench=True)
    assert not list(tmp_path.iterdir())


def test_slower_group_is_undone_and_the_other_stays(tmp_path, monkeypatch):
    def planted(job, setting, node, body, arrays):
        return Duel(1, 2, 0.4, 0.5, 0.6, 9) if body.steps[0].op_type == "Exp" else Duel(2, 1, 1.9, 2, 2.1, 9)

    monkeypatch.setattr(measure, "time_alone", planted)
    result = onnxfuse.optimize(LAYERS, tmp_path / "out.onnx", device="cpu", bench=True)
    report = result.report
    assert [group["nodes"] for group in report["undone"]] == [["d", "y"]]
    assert [left["node"] for left in report["left"] if left["reason"] == UNDONE] == ["d", "y"]
    assert [group["nodes"] for group in report["bench"]["groups"]] == [["a", "b"]]
    assert [node.op_type for node in onnx.load(result.model).graph.node][1:] == ["MatMul", "Exp", "Neg"]
    assert report["model_check"]["outcome"] == "passed"
    assert onnxfuse.session(result.model).run(None, {"x": normal(2, 64)})[0].shape == (2, 64)


@pytest.mark.parametrize(
    ("users", "is_undone"),
    [
        ([(1, 0.8, 0.9)], True),
        ([(1, 0.8, 1.1)], False),  # within the noise
        ([(1, 0.8, 0.9), (50, 1.5, 1.6)], False),  # the kernel gains more elsewhere
        ([(50, 0.8, 0.9), (1, 1.5, 1.6)], True),
    ],
)
def test_groups_of_one_kernel_are_weighed_together(users, is_undone):
    groups = [
        {"kernel": "k", "calls": 1, "alone": {"after_ms": ms, "speedup": speedup, "spread": [0, high]}}
        for ms, speedup, high in users
    ]
    assert measure.slower({"groups": groups}) == (groups if is_undone else [])
