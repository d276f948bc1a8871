"""What the kernel compiler tells the rewriters.

Each function raises Unsupported for what can have no kernel.
"""

from __future__ import annotations

import math
from functools import lru_cache

from onnxfuse.devices import Device
from onnxfuse.estimates import Estimate
from onnxfuse.format.body import Body
from onnxfuse.kernels.dtypes import width
from onnxfuse.kernels.lower import lower
from onnxfuse.kernels.nests import SHORT_ROW
from onnxfuse.kernels.ops import knows, lookup
from onnxfuse.kernels.ops.table import Role
from onnxfuse.kernels.schedule import schedule

__all__ = ["estimate", "is_arithmetic_on_sizes", "is_vectorised", "knows", "reads_on_host"]


def reads_on_host(domain: str, op_type: str, version: int, position: int) -> bool:
    return lookup(domain, op_type, version).role(position) in (Role.HOST, Role.FIXED)


@lru_cache(maxsize=4096)
def is_vectorised(body: Body) -> bool:
    return not any(tensor.op == "map" and tensor.attr.is_slow for tensor in lower(body).tensors)


@lru_cache(maxsize=4096)
def is_arithmetic_on_sizes(body: Body) -> bool:
    return all(tensor.op == "known" for tensor in lower(body).outputs)


def estimate(body: Body, device: Device) -> Estimate:
    kernel = schedule(body, device).plans[-1]
    if device is not Device.CPU:
        schedule(body)  # a library for a GPU serves the CPU too
    nests = [nest for nest in kernel.nests if 0 not in nest.sizes]
    moved = scattered = 0
    for nest in nests:
        for x in nest.operands:
            if x.attr and x.attr not in kernel.private and x not in nest.links:
                moved += width(x.dtype) * nest.elements(x)
        fetched = [width(x.dtype) for x in nest.values if x.op == "fetch"]
        moved += sum(fetched) * math.prod(nest.sizes)
        # In short rows, a Gather fetches element by element.
        if any(nest.sizes[axis] < SHORT_ROW for axis in nest.long_axes[-1:]):
            scattered += len(fetched) * math.prod(nest.sizes)
    return Estimate(len(nests), sum(len(nest.passes) for nest in nests), abs(moved), abs(scattered))
