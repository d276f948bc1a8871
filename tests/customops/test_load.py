"""Many threads, sessions, loads and processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse.customops.build import build
from onnxfuse.customops.toolchain import FLAGS, Toolchain, host
from tests import support
from tests.support.models import kernel_of, normal, parse, rewritten
from tests.support.running import kernel_session, library_for

SOFTMAX = "(float[N,M] x) => (float[N,M] y) { y = Softmax(x) }"


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(("sanitiser", "loads"), [("thread", 50), ("address", 1000)])
def test_glue_neither_races_nor_leaks(sanitiser, loads, tmp_path):
    gcc = Toolchain(("gcc", f"-fsanitize={sanitiser}"), host().machine, "", (*FLAGS, "-Og"))
    library, program = tmp_path / "library.so", tmp_path / "host"
    library.write_bytes(build([kernel_of(SOFTMAX)], "domain", gcc))
    program.write_bytes(gcc.link([gcc.compile(Path(support.__file__).with_name("host.c").read_text())], ()))
    program.chmod(0o700)
    done = subprocess.run([program, library, str(loads)], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


def test_onnxruntime_loads_and_unloads_a_library_a_thousand_times(tmp_path):
    fused, _ = rewritten(parse(SOFTMAX), fuse_all=True)
    path = shutil.copy(library_for(fused).path, tmp_path / "own.so")
    for _ in range(1000):
        assert (
            kernel_session(fused, path, threads=1).run(None, {"x": np.ones((1, 4), np.float32)})[0][0, 0]
            == 0.25
        )


def test_two_processes_share_an_empty_cache(tmp_path):
    onnx.save(
        parse("(float[N,8] x) => (float[N,8] y) { m = Mul(x, w)  y = Abs(m) }", w=normal(8)),
        tmp_path / "m.onnx",
    )
    command = [sys.executable, "-m", "onnxfuse", "optimize", tmp_path / "m.onnx", "--device", "cpu", "-o"]
    environment = {**os.environ, "ONNXFUSE_CACHE": str(tmp_path / "cache")}
    processes = [subprocess.Popen([*command, tmp_path / f"{name}.onnx"], env=environment) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    assert (tmp_path / "a.so").read_bytes() == (tmp_path / "b.so").read_bytes()
