"""The real library against the stand-in driver. Each runs in a process of its own, given the driver's state."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxfuse
from onnxfuse.customops import gpu, nvrtc
from onnxfuse.customops.library import KernelError
from tests.support.cuda import provider, standin
from tests.support.models import kernel_of, normal, parse, rewritten
from tests.support.running import assert_same_bits, library_for, library_of

GRAPH = (
    "(float[N,M] x, float[N,1] a, float[M] b) => (float[N,M] y) { scaled = Mul(x, a)  y = Sub(scaled, b) }"
)
onnxruntime.set_default_logger_severity(4)


def inputs(rows, columns):
    return {"x": normal(rows, columns), "a": normal(rows, 1), "b": normal(columns)}


def wanted(x, a, b):
    return x * a - b


def session_of(graph=GRAPH, architectures=(90,)):
    fused, _ = rewritten(parse(graph), fuse_all=True)
    return provider.cuda_session(fused, library_for(fused, cuda=nvrtc.targets(architectures)))


def session_launches_on_its_stream_and_loads_nothing_in_a_run(state):
    session = session_of()
    assert (state.loads, state.launches) == (1, 0)
    assert_same_bits(session.run(None, inputs(50, 64))[0], wanted(**inputs(50, 64)))
    assert (state.loads, state.launches, state.copies) == (1, 1, 4)
    assert state.last_stream == ctypes.c_void_p.in_dll(provider.plugin(), "provider_stream").value
    assert (state.last_grid, state.last_block) == (4, 128)


def variant_follows_the_shapes(state):
    session = session_of()
    cases = [(inputs(9, 1001), b"packs"), (inputs(500, 3), b"elements"), (inputs(700, 600), b"packs")]
    cases.append(({**inputs(9, 64), "x": normal(1, 64)}, b"elements"))
    for feeds, variant in cases:
        assert_same_bits(session.run(None, feeds)[0], wanted(**feeds))
        assert state.last_kernel.endswith(variant)
    assert session.run(None, inputs(0, 5))[0].shape == (0, 5)
    assert state.launches == len(cases)


def misaligned_tensor_takes_the_general_variant(state):
    x = standin.asarray(normal(101))
    x.data.ptr, x.shape = x.data.ptr + 4, (100,)
    (y,) = onnxfuse.launch(parse("(float[N] x) => (float[N] y) { y = Neg(x) }"), [x])
    assert_same_bits(y.get(), -normal(101)[1:])
    assert state.last_kernel.endswith(b"elements")


def tensors_stay_on_the_device_between_groups(state):
    chain = "  ".join(f"v{k + 1} = {['Neg', 'Abs'][k % 2]}(v{k})" for k in range(130))
    session_of(f"(float[N] v0) => (float[N] v130) {{ {chain} }}").run(None, {"v0": normal(9)})
    assert (state.launches, state.copies) == (3, 2)


def shape_operands_stay_on_the_host(state):
    graph = """(float[N,M] x, float[A,B] like) => (float[?,?] y) <int64 two = {2}> {
        s = Shape(like)  d = Mul(s, two)  h = Div(d, two)  e = Neg(x)  r = Reshape(e, h)  y = Transpose(r) }"""
    (y,) = session_of(graph).run(None, {"x": normal(6, 40), "like": normal(20, 12)})
    assert_same_bits(y, -normal(6, 40).reshape(20, 12).T)
    assert (state.launches, state.copies) == (1, 2)  # x in, and y out


def reduction_follows_the_shapes(state):
    session = session_of("(float[N,M] x) => (float[N,M] y) { y = Softmax(x) }")
    # Few long rows take two stages for each total, and then the last pass.
    for shape, variant, launches in (
        ((300, 128), b"held", 1),
        ((2, 9000), b"chunked", 1),
        ((1, 300_000), b"streamed", 5),
    ):
        x, state.launches = normal(*shape), 0
        np.testing.assert_allclose(
            session.run(None, {"x": x})[0], np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5
        )
        assert (state.last_kernel.endswith(variant), state.launches) == (True, launches)


def errors_reach_the_caller(state):
    session = session_of()
    with pytest.raises(Exception, match='node "y": sizes 4 and 3 do not broadcast'):
        session.run(None, {**inputs(2, 4), "b": normal(3)})
    for function in (
        "cuStreamGetCtx",
        "cuCtxPushCurrent_v2",
        "cuCtxGetDevice",
        "cuLaunchKernel",
        "cuCtxPopCurrent_v2",
    ):
        state.failing = function.encode()
        with pytest.raises(Exception, match=f"{function} failed: CUDA_ERROR_LAUNCH_FAILED"):
            session.run(None, inputs(2, 4))
    for function in "cuDeviceGetAttribute", "cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetFunction":
        state.failing = function.encode()
        with pytest.raises(Exception, match=f"{function} failed"):
            session_of(architectures=[80, 90])
    state.failing = b""
    assert state.loads - state.unloads == 1
    assert_same_bits(session.run(None, inputs(2, 4))[0], wanted(**inputs(2, 4)))


def zero_divisor_gives_the_dividend(state):
    session = session_of(
        "(int32[N] a, int32[N] b) => (int32[N] q, int32[N] r) { q = Div(a, b)  r = Mod(a, b) }"
    )
    results = session.run(None, {"a": np.int32([7, 7]), "b": np.int32([0, 2])})
    assert [result.tolist() for result in results] == [[7, 3], [7, 1]]


def each_gpu_gets_the_code_for_it(state):
    kernel = kernel_of("(float[N] x) => (float[N] y) { y = Neg(x) }")
    for architectures, has, gets in [
        ([80, 90], 86, (80, 0)),
        ([80, 86, 90], 89, (86, 0)),
        ([75, 90], 120, (75, 1)),
    ]:
        library, state.architectures[1] = library_of([kernel], nvrtc.targets(architectures)), has
        for device, code in (0, (90, 0)), (1, gets), (0, (90, 0)):
            standin.use_device(device)
            assert_same_bits(library.run_on_gpu(kernel, [normal(5)])[0].get(), -normal(5))
            assert (state.last_device, state.last_architecture, state.last_was_ptx) == (device, *code)
    assert state.loads == 6
    with pytest.raises(KernelError, match="--cuda-arch 90"):
        library_of([kernel], nvrtc.targets([100])).run_on_gpu(kernel, [normal(5)])


def stream_decides_the_gpu(state):
    standin.use_device(1)
    stream = gpu.cupy().cuda.get_current_stream
    standin.use_device(0)
    gpu.cupy().cuda.get_current_stream = stream
    kernel = kernel_of("(float[N] x) => (float[N] y) { y = Neg(x) }")
    library_of([kernel], nvrtc.targets([80, 90])).run_on_gpu(kernel, [normal(5)])
    device = ctypes.c_int()
    standin.call("cuCtxGetDevice", ctypes.byref(device))
    assert (state.last_device, device.value) == (1, 0)


def threads_share_sessions(state):
    sessions, start = [session_of(), session_of()], threading.Barrier(6)

    def work(number):
        start.wait()
        for rows in range(1, 20):
            feeds = inputs(rows, number + 1)
            assert_same_bits(sessions[number % 2].run(None, feeds)[0], wanted(**feeds))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert (state.launches, state.loads) == (6 * 19, 1)


def unloading_the_library_unloads_its_code(state, folder):
    result = onnxfuse.optimize(parse(GRAPH), folder / "m.onnx", cuda_architectures=[90], check=False)
    session = provider.cuda_session(onnx.load(result.model), SimpleNamespace(path=result.library))
    del session
    gc.collect()
    assert (state.loads, state.unloads) == (1, 1)


def auto_means_cuda_and_checks_on_the_gpu(state, folder):
    report = onnxfuse.optimize(parse(GRAPH), folder / "m.onnx").report
    assert (report["device"], report["cuda"]["checked"]) == ("cuda", True)
    assert state.launches >= 10


def launch_takes_gpu_arrays(state):
    feeds = inputs(7, 40)
    model = parse(GRAPH.replace(", float[M] b", ""), b=feeds["b"])
    (y,) = onnxfuse.launch(model, [standin.asarray(feeds["x"]), feeds["a"]])
    assert_same_bits(y.get(), wanted(**feeds))
    assert state.last_stream == gpu.cupy().cuda.get_current_stream().ptr
