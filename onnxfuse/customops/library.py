"""A built library, called from Python through its kernels' plain C entry."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from onnxfuse.customops import gpu
from onnxfuse.customops.cache import loadable
from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import Array
from onnxfuse.kernels.schedule import Kernel

# Waking one of Python's threads costs about this many additions.
GRAIN = 20_000_000


class KernelError(OnnxfuseError):
    """A kernel refused its inputs. `step` is the place, in its body, of the node that did."""

    def __init__(self, step: int, message: str) -> None:
        super().__init__(message)
        self.step = step


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("shape", c_void_p), ("rank", c_size_t))


_Task = CFUNCTYPE(None, c_void_p, c_size_t)
_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t, POINTER(c_int64), c_size_t)
_Reserve = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Parallel = CFUNCTYPE(None, c_void_p, _Task, c_void_p, c_size_t)


class _Call(ctypes.Structure):
    """kernel.h's of_call, and after it what the callbacks need."""

    _fields_ = (
        ("kernel", c_void_p),
        ("inputs", POINTER(_Tensor)),
        ("allocate", _Allocate),
        ("reserve", _Reserve),
        ("parallel", _Parallel),
        ("stream", c_void_p),
        ("grain", c_int64),
        ("on_cuda", c_int32),
        ("isa", c_int32),
        ("failed", c_int32),
        ("step", c_int32),
        ("scratch", c_void_p),
        ("message", c_char * 128),
        ("outputs", ctypes.py_object),
    )


@_Allocate  # type: ignore[untyped-decorator]
def _allocate(address: int, number: int, shape: Any, rank: int) -> int:
    """Replaces an output's type with its array."""
    call = _Call.from_address(address)
    return _make(call, number, shape[:rank])


@_Reserve  # type: ignore[untyped-decorator]
def _reserve(address: int, size: int) -> int:
    """Scratch arrays follow the outputs."""
    call = _Call.from_address(address)
    call.outputs.append(np.uint8)
    return _make(call, -1, [size])


def _make(call: _Call, number: int, shape: Sequence[int]) -> int:
    try:
        call.outputs[number] = array = _numpy(call.on_cuda).empty(shape, call.outputs[number])
    except BaseException:  # an exception cannot cross the kernel, which must not go on without memory
        call.failed, call.message = 1, b"out of memory"
        return 0
    return _address(array)


def _numpy(on_cuda: bool) -> Any:
    return gpu.cupy() if on_cuda else np


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


@_Parallel  # type: ignore[untyped-decorator]
def _parallel(call: int, task: Any, argument: int, count: int) -> None:
    tasks = iter(range(count))

    def work() -> None:
        for number in tasks:
            task(argument, number)

    helpers = [_pool(os.getpid()).submit(work) for _ in range(min(count, os.cpu_count() or 1) - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            helper.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "onnxfuse")


class Library:
    def __init__(self, content: bytes, suffix: str) -> None:
        self.path = loadable(content, suffix)
        try:
            self._dll = ctypes.CDLL(str(self.path))
            self._dll.onnxfuse_find.restype = c_void_p
        except (OSError, AttributeError) as error:
            raise OnnxfuseError(f"cannot be loaded here ({error})") from None
        self._dll.onnxfuse_domain.restype = c_char_p
        self.domain: str = self._dll.onnxfuse_domain().decode()
        self.has_cuda = bool(self._dll.onnxfuse_has_cuda())
        self.best_isa: int = self._dll.onnxfuse_isa()

    def __contains__(self, name: str) -> bool:
        return bool(self._dll.onnxfuse_find(name.encode()))

    def run(
        self, kernel: Kernel, inputs: Sequence[Any], isa: int | None = None, grain: int = GRAIN
    ) -> list[Array]:
        """On the CPU. The inputs must have the kernel's element types."""
        return self._call(kernel, inputs, _Call(grain=grain, isa=self.best_isa if isa is None else isa))

    def run_on_gpu(self, kernel: Kernel, inputs: Sequence[Any]) -> list[Any]:
        """On CuPy's current stream, without waiting for it."""
        return self._call(
            kernel, inputs, _Call(on_cuda=True, stream=gpu.cupy().cuda.get_current_stream().ptr)
        )

    def _call(self, kernel: Kernel, inputs: Sequence[Any], call: _Call) -> list[Any]:
        arrays = [
            _numpy(call.on_cuda and kind.fixed is None).asarray(
                array.get() if kind.fixed is not None and gpu.holds(array) else array, order="C"
            )
            for array, kind in zip(inputs, kernel.body.inputs, strict=True)
        ]
        shapes = [(c_int64 * array.ndim)(*array.shape) for array in arrays]
        tensors = [
            _Tensor(_address(a), ctypes.addressof(s), a.ndim) for a, s in zip(arrays, shapes, strict=True)
        ]
        call.kernel = self._dll.onnxfuse_find(kernel.body.name.encode())
        call.inputs = (_Tensor * len(tensors))(*tensors)
        call.allocate, call.reserve, call.parallel = _allocate, _reserve, _parallel
        call.outputs = outputs = [buffer.dtype.numpy() for buffer in kernel.outputs]
        if self._dll.onnxfuse_run(ctypes.byref(call)):
            raise KernelError(call.step, call.message.decode())
        return outputs[: len(kernel.outputs)]
