"""This machine's GPU, through CuPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxfuse.customops.nvrtc import Target


def cupy() -> Any:
    import cupy

    return cupy


def is_usable() -> bool:
    try:
        return bool(cupy().is_available())
    except (ImportError, RuntimeError):
        return False


def holds(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def architecture() -> int:
    """That of the current GPU: 90 for sm_90."""
    return int(cupy().cuda.Device().compute_capability)


def can_run(targets: Sequence[Target]) -> bool:
    """The last of `nvrtc.targets` is the PTX, which serves its own architecture and every later one."""
    return bool(targets) and is_usable() and architecture() >= targets[-1].architecture
