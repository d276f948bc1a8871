"""Sessions that run a library's CUDA kernels: under onnxruntime-gpu if it is here, or else under provider.c."""

import ctypes
from functools import cache
from pathlib import Path

import onnxruntime

from onnxfuse.customops.cache import loadable
from onnxfuse.customops.toolchain import host
from onnxfuse.sessions import CPU, CUDA
from tests.support.running import without_bodies


@cache
def plugin():
    toolchain = host()
    source = Path(__file__).with_suffix(".c").read_text()
    path = loadable(toolchain.link([toolchain.compile(source, ["-w"])]), toolchain.suffix)
    onnxruntime.register_execution_provider_library("onnxfuse-tests", str(path))
    return ctypes.CDLL(path)


@cache
def has_real_provider():
    return CUDA in onnxruntime.get_available_providers()


def cuda_session(fused, library):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library.path))
    providers = [CUDA, CPU] if has_real_provider() else None
    if not providers:
        plugin()
        options.add_provider_for_devices([d for d in onnxruntime.get_ep_devices() if d.ep_name == CUDA], {})
    model = without_bodies(fused).SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
