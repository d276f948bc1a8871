import platform
import shutil

import pytest

import onnxfuse


@pytest.fixture(autouse=True)
def needs_nvrtc_and_a_host_compiler():
    if not (onnxfuse.can_fuse("cuda") and shutil.which("g++") and platform.machine() == "x86_64"):
        pytest.skip("needs CuPy, NVRTC and g++ on x86-64")
