import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import onnxfuse
from onnxfuse import sessions
from onnxfuse.cli import app
from onnxfuse.customops.toolchain import RUNTIME
from onnxfuse.devices import Device
from tests.cuda import scenarios
from tests.support.cuda.standin import with_standin
from tests.support.models import grouped_ops, normal, parse
from tests.support.running import kernel_session

SCENARIOS = [
    f
    for _, f in inspect.getmembers(scenarios, inspect.isfunction)
    if "state" in inspect.signature(f).parameters
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_against_the_standin_driver(scenario, tmp_path):
    with_standin(scenario, *[tmp_path][: "folder" in inspect.signature(scenario).parameters])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit's cuda.h")
def test_declarations_match_nvidias_header(tmp_path):
    checks = """
        #include <cuda.h>
        #include "driver.h"
        template <class... A, class... B> constexpr bool alike(CUresult (*)(A...), int (*)(B...)) {
            return ((sizeof(A) == sizeof(B)) && ...);
        }
        #define CHECK(name, parameters) static_assert(alike(name, (int(*) parameters)0), #name);
        CU_FUNCTIONS(CHECK)
        static_assert(CU_MAJOR == +CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        static_assert(CU_MINOR == +CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    """
    (tmp_path / "checks.cpp").write_text(checks)
    done = subprocess.run(
        ["nvcc", "-c", f"-I{RUNTIME}", "checks.cpp"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, re.findall("error.*", done.stderr)) == (0, [])


def test_library_is_built_and_serves_the_cpu_with_no_gpu(tmp_path):
    onnx.save(parse(scenarios.GRAPH), tmp_path / "m.onnx")
    arguments = [
        "optimize",
        str(tmp_path / "m.onnx"),
        "--device",
        "cuda",
        "--cuda-arch",
        "80,sm_90",
        "--json",
    ]
    report = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert (report["device"], report["cuda"]["targets"]) == ("cuda", ["sm_90", "sm_80", "compute_80"])
    feeds, (model, library) = scenarios.inputs(3, 5), report["files"]
    np.testing.assert_array_equal(
        kernel_session(onnx.load(model), library).run(None, feeds)[0], scenarios.wanted(**feeds)
    )


def test_unknown_architecture_lists_the_known(tmp_path):
    with pytest.raises(onnxfuse.OnnxfuseError, match=r"no architecture 12; it has .*90"):
        onnxfuse.optimize(parse(scenarios.GRAPH), tmp_path / "m.onnx", cuda_architectures=[12])


def test_without_cupy_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    assert not onnxfuse.can_fuse("cuda")
    with pytest.raises(onnxfuse.OnnxfuseError, match="pip install cupy-cuda13x nvidia-cuda-nvrtc"):
        onnxfuse.optimize(parse(scenarios.GRAPH), tmp_path / "m.onnx", device="cuda")


@pytest.mark.parametrize(
    ("device", "asked", "providers", "registered"),
    [
        ("cpu", None, [sessions.CPU], True),
        ("cpu", [(sessions.CUDA, {})], [(sessions.CUDA, {})], False),
        ("cuda", None, [sessions.CUDA, sessions.CPU], True),
    ],
)
@pytest.mark.filterwarnings("ignore:the library is for the CPU")
def test_cpu_library_is_kept_out_of_a_cuda_session(
    device, asked, providers, registered, tmp_path, monkeypatch
):
    result = onnxfuse.optimize(
        parse(scenarios.GRAPH), tmp_path / "m.onnx", device=device, cuda_architectures=[90]
    )
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [sessions.CUDA, sessions.CPU])
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda model, options, providers: (options, providers)
    )
    options, chosen = onnxfuse.session(result.model, providers=asked)
    assert (chosen, options in sessions._registered) == (providers, registered)


@pytest.mark.parametrize(
    ("graph", "on_cpu", "on_cuda"),
    [
        (
            "(float[1,8,9,9] x) => (float[] y) { c = Conv(x, w)  s = Sigmoid(c)  y = Mul(c, s) }",
            [],
            [["Sigmoid", "Mul"]],
        ),
        ("(double[N] x) => (double[N] y) { e = Erf(x)  y = Neg(e) }", [], [["Erf", "Neg"]]),
        ("(float[N,M] x) => (float[N,M] y) { y = Sin(x) }", [["Sin"]], []),
    ],
)
def test_fusion_follows_the_device(graph, on_cpu, on_cuda):
    model = parse(graph, w=normal(8, 8, 1, 1))
    assert [grouped_ops(model, device=device) for device in Device] == [on_cpu, on_cuda]


def test_gpu_check_passes_its_rehearsal():
    command = [sys.executable, "-m", "tools.gpu_check", "--rehearse"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, "| add_rmsnorm |" in done.stdout) == (0, True), done.stdout + done.stderr
