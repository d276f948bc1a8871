"""Running models under onnxruntime so that only a kernel, never the fallback, can have given the answer."""

import ctypes
import itertools
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime

from onnxfuse.customops import build, toolchain
from onnxfuse.customops.library import Library
from onnxfuse.format import groups
from onnxfuse.kernels.cpu.source import cpu_loops
from onnxfuse.kernels.schedule import schedule
from tests.support.models import DOMAIN, rewritten

# The oldest onnxruntime that we support knows no later ones.
NEWEST_IR, NEWEST_OPSET = 11, 24


@cache
def runnable_isas():
    host = toolchain.host()
    return range(Library(build.build([], DOMAIN, host), host.suffix).best_isa + 1)


def block_jobs(kernels, compiler, isas):
    """Compile the kernels for just these instruction sets, by number. The others get empty tables."""
    wanted = itertools.cycle(number in isas for number in range(len(compiler.isas)))
    others = [isa for number, isa in enumerate(compiler.isas) if number not in isas]
    stubs = "".join(f"void *{cpu_loops(kernel).name}_{isa};" for kernel in kernels for isa in others)
    return [*itertools.compress(build.cpu_jobs(kernels, compiler), wanted), partial(compiler.compile, stubs)]


def library_of(kernels, cuda=(), isas=None):
    """It has the instruction sets that this CPU can run, unless `isas` says otherwise."""
    kernels, host = list({k.body: k for k in kernels}.values()), toolchain.host()
    jobs = build.runtime_jobs(kernels, DOMAIN, host, bool(cuda)) + build.cuda_jobs(kernels, host, cuda)
    jobs += block_jobs(kernels, host, runnable_isas() if isas is None else isas)
    return Library(host.link(build.run_jobs(jobs)), host.suffix)


def library_for(*fused, cuda=()):
    """For onnxruntime, which takes only the best instruction set."""
    kernels = (schedule(body) for model in fused for body in groups.stored(model)[1])
    return library_of(kernels, cuda, runnable_isas()[-1:])


def host_session(model, library=None, optimised=False, threads=2):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def without_bodies(fused):
    """The model loads only with a kernel for each of its groups, and it has at least one."""
    assert groups.calls(fused)
    bare = onnx.ModelProto.FromString(fused.SerializeToString())
    for place in reversed(
        [k for k, f in enumerate(bare.functions) if f.domain.startswith(groups.DOMAIN_PREFIX)]
    ):
        del bare.functions[place]
    bare.ir_version = min(bare.ir_version, NEWEST_IR)
    for opset in bare.opset_import:
        opset.version = min(opset.version, NEWEST_OPSET)
    return bare


def kernel_session(fused, library=None, **options):
    return host_session(without_bodies(fused), library or library_for(fused).path, optimised=True, **options)


def run(session, feeds):
    """`session.run`, for bfloat16 too."""
    arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    values = {name: wrap(a, onnx.helper.np_dtype_to_tensor_dtype(a.dtype)) for name, a in arrays.items()}
    results = []
    for value in session.run_with_ort_values(None, values):
        array = np.empty(value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
        if array.size:
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
        results.append(array)
    return results


def run_fused(model, fuse_all=True, **feeds):
    return run(kernel_session(rewritten(model, fuse_all=fuse_all)[0]), feeds)


def assert_same_bits(actual, wanted):
    """Equal down to the signs of zeros. Any NaN equals any other."""
    actual, wanted = np.asarray(actual), np.asarray(wanted)
    np.testing.assert_array_equal(actual, wanted, strict=True)
    if actual.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(actual)[actual == 0], np.signbit(wanted)[actual == 0])


def assert_runs_like_original(model, *all_feeds, fuse_all=True, tolerance=1e-5):
    """With its kernels, and also with onnxruntime inlining the bodies."""
    fused, _ = rewritten(model, fuse_all=fuse_all)
    original = host_session(model)
    for session in kernel_session(fused), host_session(fused, optimised=True):
        for feeds in all_feeds:
            for actual, wanted in zip(session.run(None, feeds), original.run(None, feeds), strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, strict=True)
    return fused
