"""The examples check their own results, which the fallback gives too. These tests see the kernels run."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import onnxfuse
from onnxfuse import registry
from onnxfuse.customops.toolchain import host
from tests.support.c_host import HEADER, build_host, kernels_in, run_host
from tests.support.models import normal, parse
from tools.ops_table import page

ROOT = Path(__file__).parents[1]


@pytest.fixture
def kernels_run(tmp_path, monkeypatch):
    """Gives a function that counts, for each session with options so far, the kernels that it ran."""
    sessions, create = [], onnxruntime.InferenceSession.__init__

    def profiled(self, model, sess_options=None, *others, **named):
        if sess_options:
            sess_options.enable_profiling = True
            sess_options.profile_file_prefix = str(tmp_path / f"profile{len(sessions)}")
            sessions.append(self)
        create(self, model, sess_options, *others, **named)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", profiled)
    monkeypatch.chdir(tmp_path)
    return lambda: [kernels_in(session.end_profiling()) for session in sessions]


def run_example(name):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def code_in(document):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / document).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("name", "kernels"), [("graph_surgery", [1]), ("notebook", [1, 1]), ("two_models", [1, 1])]
)
def test_example_runs_its_kernels(name, kernels, kernels_run):
    run_example(name)
    assert kernels_run() == kernels


def test_torch_export(kernels_run):
    pytest.importorskip("onnxscript")
    pytest.importorskip("torch")
    run_example("torch_export")
    assert kernels_run() == [2]


def test_sentence_transformers(kernels_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip("optimum.onnxruntime")
    pytest.importorskip("sentence_transformers")
    import transformers

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat on mat a dog"
    (vocabulary := tmp_path / "vocab.txt").write_text(words.replace(" ", "\n"))
    transformers.BertTokenizerFast(str(vocabulary)).save_pretrained("tiny")
    transformers.BertModel(transformers.BertConfig(12, 32, 1, 2, 64)).save_pretrained("tiny")
    monkeypatch.setattr(sys, "argv", ["", "tiny"])
    run_example("sentence_embeddings")
    assert kernels_run()[-1] > 0


@pytest.mark.skipif(not HEADER.is_file(), reason="needs ONNXRUNTIME_HEADER, the path of onnxruntime_c_api.h")
def test_c_host(tmp_path):
    model = parse("(float[N,M] x, float[M] w) => (float[N,M] y) { m = Mul(x, w)  y = Relu(m) }")
    result = onnxfuse.optimize(model, tmp_path / "model.onnx", device="cpu", check=False)
    program = build_host(host(), Path(onnxruntime.__file__).parent, tmp_path)
    x, w = normal(300, 700), normal(700)
    (y,), kernels = run_host([program], result.model, result.library, [x, w])
    np.testing.assert_array_equal(np.frombuffer(y, np.float32), np.maximum(x * w, 0).ravel())
    assert kernels == 1


def test_documented_op_gets_a_kernel(kernels_run, monkeypatch):
    monkeypatch.setattr(registry, "_definitions", {})
    definition, use, *_ = code_in("extending.md")
    exec(definition + use, {})
    assert kernels_run() == [1]


def test_documented_onnxscript_op_is_the_same_op(kernels_run, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.setattr(registry, "_definitions", {})
    _, use, definition, *_ = code_in("extending.md")
    # onnxscript reads a function's source from its file.
    (script := tmp_path / "script.py").write_text(definition + use)
    runpy.run_path(str(script))
    assert kernels_run() == [1]


def test_documented_strict_copy_loads_only_with_its_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("(float[N] x) => (float[N] y) { e = Exp(x)  y = Neg(e) }")
    onnxfuse.optimize(model, "model.fused.onnx", device="cpu", check=False)
    exec(next(code for code in code_in("deployment.md") if "strict.onnx" in code), {})
    assert onnxruntime.InferenceSession("strict.onnx", onnxfuse.session_options("model.fused.onnx"))
    with pytest.raises(Exception, match="is not a registered function/op"):
        onnxruntime.InferenceSession("strict.onnx")


def test_page_of_ops_is_current():
    assert (ROOT / "docs" / "ops.md").read_text() == page(), "run python -m tools.ops_table"
