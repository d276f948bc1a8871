"""Tests and times the CUDA back end on this machine's GPU: python -m tools.gpu_check [PART]...

It needs CuPy, gcc, onnx, onnx-ir, onnx-shape-inference, platformdirs, SciPy, PyTorch and an onnxruntime; JAX
and compute-sanitizer are used if they are there. It needs no network, no ziglang and no installed onnxfuse.
With --rehearse, a small part of it runs against the tests' stand-in driver.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import traceback

import numpy as np
import onnxruntime

import onnxfuse
from onnxfuse.checking.check import check, runners
from onnxfuse.customops import gpu, nvrtc
from tests.support import conformance, layouts
from tests.support.cuda import provider, standin
from tests.support.mixed_graphs import mixed_graph
from tests.support.models import kernel_of, normal, parse, rewritten
from tests.support.random_graphs import TYPES, each_op_of, random_graph
from tests.support.running import library_for, library_of, run
from tools import accuracy, gpu_table


def target():
    return [nvrtc.Target(gpu.architecture())]


def node_tests(rehearsal):
    cases = [case for case in conformance.node_cases() if "_expanded" not in case.name]
    cases = cases[::60] if rehearsal else cases
    models = [rewritten(case.model, fuse_all=True)[0] for case in cases]
    library = library_for(*models, cuda=target())
    for case, fused in zip(cases, models, strict=True):
        conformance.assert_conforms(
            case, run(provider.cuda_session(fused, library), conformance.feeds_of(case))
        )
    return f"{len(cases)} under {'onnxruntime-gpu' if provider.has_real_provider() else 'the test provider'}"


def random_graphs(rehearsal):
    models = [model for dtype in ([] if rehearsal else TYPES) for model in each_op_of(dtype)]
    models += [graph(seed) for graph in (random_graph, mixed_graph) for seed in range(2 if rehearsal else 80)]
    kernels = list(map(kernel_of, models))
    library = library_of(kernels, target())
    compared = sum(check(kernel, runners(library, kernel, on_gpu=True)[-1:]) for kernel in kernels)
    return f"{len(kernels)} kernels, {compared:,} elements compared"


def every_layout(rehearsal):
    kernels = {name: layouts.kernel_for(name) for name in list(layouts.CASES)[-2 * rehearsal :]}
    library = library_of(kernels.values(), target())
    for name, kernel in kernels.items():
        layouts.assert_right_at_every_shape(name, kernel, runners(library, kernel, on_gpu=True)[-1:])
    return f"{len(kernels)} kernels"


def functions(rehearsal):
    names, step = (["Sigmoid"], 1_000_003) if rehearsal else (list(accuracy.FUNCTIONS), 1021)
    kernels = {name: kernel_of(accuracy.model_of(name)) for name in names}
    library, x = library_of(kernels.values(), target()), accuracy.patterns(0, 2**32, step)
    with np.errstate(all="ignore"):
        errors = {
            name: accuracy.largest_error(
                name, x, library.run_on_gpu(kernel, [x])[0].get(), accuracy.FUNCTIONS[name](np.float64(x))
            )[0]
            for name, kernel in kernels.items()
        }
    assert max(errors.values()) <= 4, errors
    worst = max(errors, key=errors.get)
    return f"{len(errors)} on {len(x):,} inputs; the worst is {worst}, at {errors[worst]:.2f} ULP"


def sanitizer(rehearsal):
    program = shutil.which("compute-sanitizer")
    if not (program or rehearsal):
        return "skipped: compute-sanitizer is not on the PATH"
    command = [
        sys.executable,
        "-m",
        "tools.gpu_check",
        "random_graphs",
        "every_layout",
        *["--rehearse"] * rehearsal,
    ]
    # Without CuPy's pool, each tensor is an allocation whose bounds the sanitizer knows.
    for tool in ["memcheck"] if rehearsal else ["memcheck", "racecheck"]:
        launcher = [] if rehearsal else [program, "--tool", tool, "--error-exitcode", "1"]
        done = subprocess.run(
            [*launcher, *command, "--unpooled"], capture_output=True, text=True, timeout=120
        )
        if "Device not supported" in done.stdout:
            return "skipped: compute-sanitizer does not support this device"
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return "clean"


def ptx_and_graph_capture(rehearsal):
    kernel, x = kernel_of("(float[N] x) => (float[N] y) { y = Neg(x) }"), gpu.cupy().asarray(normal(1000))
    library = library_of([kernel], [nvrtc.Target(nvrtc.COMMON[0], is_ptx=True)])
    (y,) = library.run_on_gpu(kernel, [x])
    if not rehearsal:
        with gpu.cupy().cuda.Stream(non_blocking=True) as stream:
            library.run_on_gpu(kernel, [x])  # leaves a block in this stream's pool, for the captured run
            stream.begin_capture()
            (y,) = library.run_on_gpu(kernel, [x])
            graph = stream.end_capture()
            y.fill(0)
            graph.launch(stream)
            stream.synchronize()
    np.testing.assert_array_equal(y.get(), -normal(1000))
    return "right"


def large_indices(rehearsal):
    rows = 9 if rehearsal else 2**17 + 1
    a, b = np.arange(rows).astype(np.uint8)[:, None], np.arange(2**15 + 3).astype(np.uint8)
    model = parse("(uint8[N,1] a, uint8[M] b) => (uint8[N,M] y) { y = Add(a, b) }")
    y = onnxfuse.launch(model, [gpu.cupy().asarray(a), b])[0].get()
    np.testing.assert_array_equal(y[::4096], a[::4096] + b)
    return f"{y.size:,} elements"


PARTS = {
    part.__name__: part
    for part in (
        node_tests,
        random_graphs,
        every_layout,
        functions,
        ptx_and_graph_capture,
        large_indices,
        sanitizer,
        gpu_table.table,
        gpu_table.table_alone,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS)[:-1], metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--unpooled", action="store_true", help="allocate each array from the driver")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    onnxruntime.set_default_logger_severity(3)
    if arguments.rehearse:
        standin.install()
    else:
        os.environ.setdefault("CC", "gcc")
        if not gpu.is_usable():
            sys.exit("no GPU is usable through CuPy; --rehearse runs without one")
        if arguments.unpooled:
            gpu.cupy().cuda.set_allocator(None)
    print("The stand-in driver" if arguments.rehearse else "A GPU", f"of architecture {gpu.architecture()}")

    failed = False
    for name in arguments.parts:
        start = time.monotonic()
        try:
            outcome = PARTS[name](arguments.rehearse)
        except Exception:
            outcome, failed = f"FAILED\n{traceback.format_exc()}", True
        print(f"{name} ({time.monotonic() - start:.0f} s): {outcome}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
