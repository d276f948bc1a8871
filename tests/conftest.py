import os

import onnxruntime
import pytest

onnxruntime.set_default_logger_severity(4)


@pytest.fixture(scope="session", autouse=True)
def own_cache(pytestconfig):
    """Tests share a kernel cache, with each other and with their next run, but not with the user."""
    os.environ.setdefault("ONNXFUSE_CACHE", str(pytestconfig.cache.mkdir("onnxfuse")))
