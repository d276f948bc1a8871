"""Gives this process a stand-in GPU: the driver of driver.cpp, and as much of CuPy as onnxfuse uses."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from ctypes import c_char, c_int, c_long, c_size_t, c_void_p
from functools import cache, partial
from itertools import batched
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from onnxfuse.customops import build, gpu, nvrtc
from onnxfuse.customops.cache import loadable
from onnxfuse.customops.toolchain import FLAGS, Toolchain
from onnxfuse.devices import Device
from onnxfuse.kernels.cuda.source import cuda_source
from onnxfuse.kernels.schedule import schedule
from onnxfuse.kernels.statements import c_string

HERE = Path(__file__).parent
ARCHITECTURE = 90
BATCH = 40
# These save about a quarter of g++'s time under the sanitisers. A null or wild pointer still faults.
QUICKLY = (
    *("-fno-exceptions", "-fno-sanitize=null,vptr,pointer-overflow"),
    "--param=asan-instrumentation-with-call-threshold=0",
)


def cxx(*flags):
    common = [flag for flag in FLAGS if flag not in ("-std=gnu11", "-O2", "-fwrapv")]
    return Toolchain(("g++", *flags), "x86_64", ".so", (*common, "-std=c++17", "-fno-strict-aliasing", "-w"))


def with_shim(source):
    return (HERE / "shim.h").read_text() + source.replace('#include "shim.h"', "")


def source_of(kernels):
    return "".join(cuda_source(schedule(kernel.body, Device.CUDA)) for kernel in kernels)


def kernel_jobs(kernels, toolchain):
    """Compile the kernels' own CUDA source for the host."""
    sources = (with_shim(source_of(batch)) for batch in batched(kernels, BATCH))
    return [partial(toolchain.compile, source, QUICKLY) for source in sources]


def image_jobs(kernels, toolchain):
    """Each batch shares one PTX image. The stand-in never runs that, so NVRTC need not optimise it."""

    def embed(batch, source):
        ptx, _ = nvrtc.compile_source(
            source, nvrtc.Target(ARCHITECTURE, is_ptx=True), ["--Ofast-compile=max"]
        )
        # The driver reads only the target and the entries' names.
        heads = b"\n".join(line for line in ptx.splitlines() if b".target" in line or b".entry" in line)
        images = f"_images[] = {{{{{ARCHITECTURE}, 1, ptx}}, {{0}}}};"
        tables = "".join(f"const of_image {kernel.body.name}{images}" for kernel in batch)
        return toolchain.compile(f'#include "kernel.h"\nstatic const char ptx[] = {c_string(heads)};{tables}')

    return [partial(embed, batch, source_of(batch)) for batch in batched(kernels, BATCH)]


def driver_library(toolchain):
    objects = [toolchain.compile(with_shim((HERE / "threads.cpp").read_text()), ["-O1"])]
    objects.append(toolchain.compile((HERE / "driver.cpp").read_text()))
    return toolchain.link(objects, ["-shared", "-Wl,-soname,libcuda.so.1"])


class State(ctypes.Structure):
    _fields_ = (
        ("architectures", c_int * 2),
        ("failing", c_char * 64),
        *((name, c_long) for name in ("loads", "unloads", "launches", "copies", "allocations")),
        *((f"last_{name}", c_int) for name in ("device", "architecture", "was_ptx", "grid", "block")),
        ("last_stream", c_void_p),
        ("last_kernel", c_char * 128),
    )


class Array:
    __cuda_array_interface__ = None

    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.ndim = tuple(shape), np.dtype(dtype), len(shape)
        self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
        self._block = c_void_p()
        if self.nbytes:
            call("cuMemAlloc_v2", ctypes.byref(self._block), c_size_t(self.nbytes))
        self.data = SimpleNamespace(ptr=self._block.value or 0)

    def __del__(self):
        if self._block and driver:
            driver().cuMemFree_v2(self._block)

    def get(self):
        array = np.empty(self.shape, self.dtype)
        call("cuMemcpy", c_void_p(array.ctypes.data), self._block, c_size_t(self.nbytes))
        return array

    def copy(self):
        return asarray(self.get())


def asarray(array, order="C"):
    if isinstance(array, Array):
        return array
    array = np.asarray(array, order=order)
    copy = Array(array.shape, array.dtype)
    call("cuMemcpy", copy._block, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
    return copy


@cache
def driver():
    nvrtc.targets()  # NVRTC looks for a driver once, and is not to find this one
    nvrtc.compile_source("", nvrtc.Target(ARCHITECTURE))
    return ctypes.CDLL(loadable(driver_library(cxx()), ".so"), ctypes.RTLD_GLOBAL)


def call(name, *arguments):
    assert getattr(driver(), name)(*arguments) == 0, name


def use_device(number):
    """Makes a GPU current, and a new stream of it CuPy's."""
    context, stream = c_void_p(), c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), number)
    call("cuCtxSetCurrent", context)
    call("cuStreamCreate", ctypes.byref(stream), 0)
    current = SimpleNamespace(ptr=stream.value, synchronize=lambda: None)
    gpu.cupy().cuda.get_current_stream = lambda: current


@cache
def install():
    """From here on, each kernel that is built for CUDA is also compiled for the stand-in."""
    call("cuInit", 0)
    device = partial(SimpleNamespace, compute_capability=str(ARCHITECTURE))
    cupy = SimpleNamespace(
        empty=Array, asarray=asarray, is_available=lambda: True, cuda=SimpleNamespace(Device=device)
    )
    cupy.array = lambda array: asarray(array).copy()
    gpu.cupy = lambda: cupy
    use_device(0)
    real_jobs = build.cuda_jobs

    def cuda_jobs(kernels, toolchain, targets):
        if kernels and targets:
            objects = build.run_jobs(kernel_jobs(kernels, cxx()))
            ctypes.CDLL(loadable(cxx().link(objects), ".so"), ctypes.RTLD_GLOBAL)
        return real_jobs(kernels, toolchain, targets)

    build.cuda_jobs = cuda_jobs
    return State.in_dll(driver(), "standin")


def _scenario(function, *arguments):
    function(install(), *arguments)


def with_standin(function, *arguments):
    """Calls function(state, *arguments) in a new process, since a driver cannot be unloaded."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_scenario, function, *arguments).result()
