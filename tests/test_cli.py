import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from onnxfuse.cli import app
from tests.support.models import normal, parse

MODEL = parse("(float[N,8] x) => (float[N,8] y) { e = Exp(x)  y = Neg(e) }")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    return tmp_path


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_optimize_lists_the_files_to_ship(folder):
    result = command("optimize m.onnx")
    written = {path.name for path in folder.iterdir()} - {"m.onnx"}
    assert (result.exit_code, set(result.stdout.split()[-2:])) == (0, written)
    assert "Fused 2 nodes into 1 group" in result.stdout
    assert onnx.load("m.onnx") == MODEL


def test_build_makes_the_same_library_again(folder):
    library = folder / json.loads(command("optimize m.onnx --json").stdout)["files"][1]
    content = library.read_bytes()
    library.unlink()
    assert command("build m.fused.onnx").exit_code == 0
    assert library.read_bytes() == content


def test_json_is_alone_on_stdout():
    np.save("x.npy", normal(4, 8))
    report = json.loads(command("optimize m.onnx -o out.onnx --json --input x:x.npy --shape x:4x8").stdout)
    assert list(report["kernels"].values()) == [{"ops": ["Exp", "Neg"], "check": "passed"}]
    assert report["groups"][0]["nodes"] == ["e", "y"]


def test_flags_reach_the_rewriters():
    report = json.loads(command("optimize m.onnx --json --fuse-all --skip Exp --no-check").stdout)
    assert list(report["kernels"].values()) == [{"ops": ["Neg"], "check": "skipped"}]
    assert report["left"] == [{"node": "e", "op": "Exp", "reason": "skipped on request"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (MODEL.SerializeToString()[:40], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch"),
        (b"<html></html>", "not an ONNX model"),
        (
            parse("(float x) => (float y) { y = Neg(nowhere) }").SerializeToString(),
            "nothing defines 'nowhere'",
        ),
        (parse("(float x) => (float y) { a = Add(x, y)  y = Neg(a) }").SerializeToString(), "cycle"),
    ],
)
def test_bad_file_gets_one_line_and_no_output(content, cause, folder):
    (folder / "m.onnx").write_bytes(content)
    result = command("optimize m.onnx")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "'m.onnx'" in result.stderr
    assert cause in result.stderr
    assert [path.name for path in folder.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("optimize none.onnx", 1, "'none.onnx': No such file"),
        ("optimize m.onnx -o no/out.onnx", 1, "'no' does not exist"),
        ("optimize m.onnx --shape z:1,8", 1, "its inputs are 'x'"),
        ("optimize m.onnx --shape x:1,9", 1, "does not fit 'x'"),
        ("optimize m.onnx --input x:m.onnx", 1, "not a .npy file"),
        ("optimize m.onnx --shape x", 2, "NAME:1,3,224,224"),
        ("optimize m.onnx --device tpu", 2, "tpu"),
    ],
)
def test_wrong_arguments(line, status, cause):
    result = command(line)
    assert (result.exit_code, cause in result.stderr) == (status, True)


def test_text_from_a_model_cannot_control_the_terminal():
    model = parse("(float[N] x) => (float[N] y) { e = Exp(x)  n = Neg(e)  y = Abs(n)  dead = Abs(x) }")
    model.graph.node[-1].op_type = "[red]\x1b[2J"
    onnx.save(model, "m.onnx")
    assert r"[red]\x1b[2J" in command("optimize m.onnx").stdout


def test_demo_optimises_checks_and_times():
    result = command("demo")
    assert (result.exit_code, "Check: 1 passed" in result.stdout, " ms" in result.stdout) == (0, True, True)


def test_help_imports_no_stage():
    code = "import sys, onnxfuse.cli; print('onnx' in sys.modules, 'numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]
