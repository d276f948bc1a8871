"""The code that one group becomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxfuse.devices import Device
from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import PREFIX, Body
from onnxfuse.kernels.cpu.source import cpu_source
from onnxfuse.kernels.cuda.source import cuda_source
from onnxfuse.kernels.printing import show
from onnxfuse.kernels.prologue import prologue
from onnxfuse.kernels.schedule import schedule


def sources(wanted: str, groups: Sequence[Mapping[str, Any]], bodies: Mapping[str, Body]) -> dict[str, str]:
    """`wanted` is a group's name or number, its kernel's name, or the name of one of its nodes."""
    named = [g for g in groups if {wanted, PREFIX + wanted} & {g["name"], g["kernel"]}]
    found = named or [g for g in groups if any(step["node"] == wanted for step in g["steps"])]
    if not found:
        known = (
            f"its groups are {groups[0]['name']!r} to {groups[-1]['name']!r}" if groups else "nothing fuses"
        )
        raise OnnxfuseError(f"no group is called {wanted!r} or holds such a node; {known}")
    body = bodies[found[0]["kernel"]]
    kernel = schedule(body)
    return {
        "group": found[0]["name"],
        "ir": show(kernel),
        "prologue": "\n".join(prologue(kernel, f"{body.name}_on_cpu", Device.CPU)),
        "c": cpu_source(kernel),
        "cuda": cuda_source(schedule(body, Device.CUDA)),
    }
