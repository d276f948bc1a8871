"""What the kernel compiler tells the rewriters."""

from __future__ import annotations

from functools import lru_cache

from onnxfuse.format.body import Body
from onnxfuse.kernels.ops import knows
from onnxfuse.kernels.schedule import schedule

__all__ = ["is_vectorised", "knows"]


@lru_cache(maxsize=4096)
def is_vectorised(body: Body) -> bool:
    """False if any of its kernel goes lane by lane. Raises Unsupported if it can have no kernel."""
    values = [value for nest in schedule(body).nests for value in nest.values]
    return not any(
        value.op in ("libm", "integer_power") or (value.op == "quotient" and value.args[1].op != "const")
        for value in values
    )
