import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxfuse
from onnxfuse import flags
from onnxfuse.cli import app
from onnxfuse.customops.toolchain import TARGETS
from tests.support.hostile import with_hostile_names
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
        ("optimize m.onnx --target amiga", 2, "linux-aarch64"),
        ("optimize m.onnx --target windows-x86_64 --bench", 1, "cannot time a library for windows-x86_64"),
        ("explain m.onnx --shape z:1,8", 1, "its inputs are 'x'"),
        ("explain m.onnx --source 7", 1, "no group is called '7'"),
        ("explain m.onnx --html m.onnx", 1, "would overwrite the original"),
        ("explain m.onnx --html no/page.html", 1, "'no' does not exist"),
        ("bench none.onnx", 1, "'none.onnx': No such file"),
        ("bench m.onnx --threads -1", 2, "--threads"),
        ("unfuse none.onnx", 1, "'none.onnx': No such file"),
    ],
)
def test_wrong_arguments(line, status, cause):
    result = command(line)
    assert (result.exit_code, cause in result.stderr, result.stdout) == (status, True, "")
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("shape", ["5,8", "5x8", "[5,8]", "(5, 8)", " [ 5, 8 ]"])
def test_shape_takes_common_spellings_and_names_with_colons(shape):
    onnx.save(parse('(float[N,8] "in:0") => (float[N,8] y) { y = Exp("in:0") }'), "m.onnx")
    result = CliRunner().invoke(app, ["explain", "m.onnx", "--json", "--shape", f"in:0:{shape}"])
    assert json.loads(result.stdout)["inputs"] == {"in:0": [5, 8]}


def test_target_offers_every_toolchain():
    assert list(flags.TargetName) == list(TARGETS)


def test_foreign_target_is_checked_here_and_built_again_alike(folder):
    report = json.loads(command("optimize m.onnx --target macos-arm64 --json").stdout)
    assert report["files"] == ["m.fused.onnx", "m.fused.dylib"]
    assert [kernel["check"] for kernel in report["kernels"].values()] == ["passed"]
    assert report["model_check"]["outcome"] == "passed"
    library = (folder / "m.fused.dylib").read_bytes()
    assert library.startswith(bytes.fromhex("cffaedfe0c000001"))  # Mach-O, for arm64
    (folder / "m.fused.dylib").unlink()
    assert command("build m.fused.onnx --target macos-arm64").stdout.split() == ["Wrote:", "m.fused.dylib"]
    assert (folder / "m.fused.dylib").read_bytes() == library


def test_unfuse_gives_the_plain_nodes_back():
    command("optimize m.onnx --no-check")
    assert json.loads(command("unfuse m.fused.onnx --json").stdout) == {"files": ["m.unfused.onnx"]}
    assert [node.op_type for node in onnx.load("m.unfused.onnx").graph.node] == ["Exp", "Neg"]


def test_every_public_name_has_a_docstring():
    assert [name for name in onnxfuse.__all__ if not getattr(onnxfuse, name).__doc__] == []


def test_text_from_a_model_cannot_control_the_terminal():
    model = parse("(float[N] x) => (float[N] y) { e = Exp(x)  n = Neg(e)  y = Abs(n)  dead = Abs(x) }")
    model.graph.node[-1].op_type = "[red]\x1b[2J"
    onnx.save(model, "m.onnx")
    assert r"[red]\x1b[2J" in command("optimize m.onnx").stdout


@pytest.mark.parametrize("line", ["explain", "explain --source 0", "bench", "optimize --bench"])
def test_hostile_names_stay_text_and_a_pipe_gets_no_decoration(line, brief_timing):
    onnx.save(with_hostile_names(MODEL), "m.onnx")
    result = CliRunner(env={"FORCE_COLOR": "1"}).invoke(
        app, [*line.split(), "m.onnx"], catch_exceptions=False
    )
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.replace("\n", "").isprintable()
    assert r"[red]\x1b[2J" in result.stdout or "--source" in line


def test_name_that_stdout_cannot_encode_is_escaped():
    onnx.save(with_hostile_names(MODEL), "m.onnx")
    assert r"\u540d" in CliRunner(charset="ascii").invoke(app, ["explain", "m.onnx"]).stdout


def test_demo_optimises_checks_and_times(brief_timing):
    result = command("demo")
    assert (result.exit_code, "Check: 1 passed" in result.stdout, " ms" in result.stdout) == (0, True, True)


def test_help_imports_no_stage():
    code = "import sys, onnxfuse.cli; print(*{'onnx', 'numpy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
