import os

import onnxruntime
import pytest

onnxruntime.set_default_logger_severity(4)


@pytest.fixture(scope="session", autouse=True)
def own_cache(pytestconfig):
    """Tests share a kernel cache, with each other and with their next run, but not with the user."""
    os.environ.setdefault("ONNXFUSE_CACHE", str(pytestconfig.cache.mkdir("onnxfuse")))


@pytest.fixture
def brief_timing(monkeypatch):
    """Each duel stops after its fewest pairs."""
    monkeypatch.setattr("onnxfuse.benching.measure.SECONDS", 0)
    monkeypatch.setattr("onnxfuse.benching.alone.SECONDS", 0)
