import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon
import onnx_ir
import onnxruntime
import pytest

import onnxfuse
from onnxfuse import OnnxfuseError, pipeline
from onnxfuse.customops import build
from onnxfuse.format.groups import PREFIX
from onnxfuse.kernels.cpu.source import Loops
from tests.support.models import kernel_of, normal, parse

GRAPH = "(float[N,8] x) => (float[N,8] y) { scaled = Mul(x, w)  y = Relu(scaled) }"
X = normal(5, 8)


def model(seed=0):
    return parse(GRAPH, w=normal(8, seed=seed))


def ops_run(path, tmp_path, options=None, seed=0, **how):
    """The ops that onnxruntime's profiler sees, in a run whose result is right."""
    options = options or onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxfuse.session(path, options, **how)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], np.maximum(X * normal(8, seed=seed), 0))
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    return [event["args"]["op_name"][: len(PREFIX)] for event in events if event["cat"] == "Node"]


@pytest.mark.parametrize("convert", [lambda m: m, onnx_ir.from_proto, onnx_graphsurgeon.import_onnx])
def test_optimize_takes_models_in_memory(convert, tmp_path):
    given = model()
    result = onnxfuse.optimize(convert(given), tmp_path / "out.onnx")
    assert ops_run(result.model, tmp_path) == [PREFIX]
    assert given == model()


def test_session_can_run_the_plain_nodes(tmp_path):
    result = onnxfuse.optimize(model(), tmp_path / "out.onnx")
    result.library.unlink()
    assert ops_run(result.model, tmp_path, fused=False) == ["Mul", "Relu"]


def test_fine_tunes_share_one_options(tmp_path):
    paths = [onnxfuse.optimize(model(seed), tmp_path / f"{seed}.onnx").model for seed in range(2)]
    options = onnxfuse.session_options(*paths, paths[0])
    for seed, path in enumerate(paths):
        assert ops_run(path, tmp_path, options, seed, fused=False) == [PREFIX]


def test_optimising_again_under_a_live_session(tmp_path):
    path = onnxfuse.optimize(model(), tmp_path / "out.onnx").model
    live = onnxfuse.session(path)
    onnxfuse.optimize(model(seed=1), path)
    assert ops_run(path, tmp_path, seed=1) == [PREFIX]
    assert live.run(None, {"x": X})[0].any()


def test_library_is_written_when_nothing_fuses(tmp_path):
    plain = parse("(float[N,N] x) => (float[N,N] y) { y = MatMul(x, x) }")
    paths = [onnxfuse.optimize(plain, tmp_path / f"{name}.onnx").model for name in "ab"]
    assert onnxfuse.session(paths[0], onnxfuse.session_options(*paths)).run(
        None, {"x": np.float32([[3]])}
    ) == [9]


@pytest.mark.parametrize("cause", ["is missing", "cannot be loaded", "was built for another model"])
def test_bad_library_names_the_cure(cause, tmp_path):
    result, other = (onnxfuse.optimize(model(seed), tmp_path / f"{seed}.onnx") for seed in range(2))
    result.library.unlink()
    if cause != "is missing":
        result.library.write_bytes(other.library.read_bytes() if "another" in cause else b"junk")
    with pytest.raises(OnnxfuseError, match=f"{cause}.*onnxfuse build"):
        onnxfuse.session(result.model)


def test_failed_check_writes_nothing(tmp_path, monkeypatch):
    def wrong(body):
        other = kernel_of(
            parse("(float[N,8] x, float[8] w) => (float[N,8] y) { scaled = Mul(x, w)  y = Abs(scaled) }")
        )
        return dataclasses.replace(other, body=body)

    monkeypatch.setattr(pipeline, "schedule", wrong)
    with pytest.raises(OnnxfuseError, match="'scaled' to 'y' failed its check"):
        onnxfuse.optimize(model(), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_failed_write_leaves_the_old_files(tmp_path, monkeypatch):
    def full(source, path, weights):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    onnxfuse.optimize(model(), tmp_path / "out.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(pipeline, "write", full)
    with pytest.raises(OnnxfuseError, match="No space left"):
        onnxfuse.optimize(model(seed=1), tmp_path / "out.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_launch_takes_arrays_by_name_or_in_order(tmp_path):
    onnx.save(model(), tmp_path / "m.onnx")
    for y in onnxfuse.launch(model(), {"x": X}), onnxfuse.launch(tmp_path / "m.onnx", [np.asfortranarray(X)]):
        np.testing.assert_array_equal(y, [np.maximum(X * normal(8), 0)])


def test_launch_splits_large_work_among_threads():
    x = normal(3_000_000)
    np.testing.assert_allclose(
        onnxfuse.launch(parse("(float[N] x) => (float[N] y) { y = Sin(x) }"), [x])[0], np.sin(x), atol=1e-6
    )


@pytest.mark.parametrize(
    ("graph", "inputs", "cause"),
    [
        ("y = MatMul(x, x)", [X], "'y' is a 'MatMul'"),
        ("y = Neg(x)", [np.float64(X)], "'x' must be FLOAT, not float64"),
        ("y = Neg(x)", {"z": X}, "inputs are 'x'"),
        ("y = Add(x, w)", [X], "node 'y': sizes 8 and 3 do not broadcast"),
    ],
)
def test_launch_says_what_is_wrong(graph, inputs, cause):
    with pytest.raises(OnnxfuseError, match=cause):
        onnxfuse.launch(parse(f"(float[N,M] x) => (float[N,M] y) {{ {graph} }}", w=normal(3)), inputs)


def test_kernel_that_does_not_compile_costs_only_its_group(tmp_path, monkeypatch):
    real = build.cpu_loops
    broken = Loops(("#error no",), (), ())
    monkeypatch.setattr(
        build, "cpu_loops", lambda kernel: broken if len(kernel.body.steps) == 3 else real(kernel)
    )
    graph = "(float[N,N] x) => (float[N,N] y) { a = Exp(x)  b = Neg(a)  m = MatMul(b, b)  c = Abs(m)  d = Sqrt(c)  y = Neg(d) }"
    report = onnxfuse.optimize(parse(graph), tmp_path / "out.onnx", device="cpu").report
    assert [group["nodes"] for group in report["groups"]] == [["a", "b"]]
    assert [left["node"] for left in report["left"] if "the C compiler failed" in left["reason"]] == [
        "c",
        "d",
        "y",
    ]


def test_kill_between_the_renames_leaves_no_model(tmp_path, monkeypatch):
    onnxfuse.optimize(model(), tmp_path / "out.onnx", check=False)
    real = Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda old, new: sys.exit() if new.name == "out.onnx" else real(old, new)
    )
    with pytest.raises(SystemExit):
        onnxfuse.optimize(model(seed=1), tmp_path / "out.onnx", check=False)
    assert not (tmp_path / "out.onnx").exists()
