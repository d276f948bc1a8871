"""From a body to its loop nests: lower it, choose what to store, write out the stages, and join them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from onnxfuse.devices import Device
from onnxfuse.errors import confined
from onnxfuse.format.body import Body
from onnxfuse.kernels.example import Example, typical
from onnxfuse.kernels.ir import Buffer
from onnxfuse.kernels.lower import lower
from onnxfuse.kernels.nests import Nest, nests
from onnxfuse.kernels.placement import place
from onnxfuse.kernels.stages import Stage, stages
from onnxfuse.kernels.tensors import Check, Tensor


@dataclass(frozen=True, eq=False)
class Kernel:
    """A `private` buffer serves one nest, which usually needs only a few rows of it at a time."""

    body: Body
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    private: frozenset[Buffer]
    checks: tuple[Check, ...]
    nests: tuple[Nest, ...]
    example: Example
    tensors: tuple[Tensor, ...]


def schedule(body: Body, device: Device = Device.CPU) -> Kernel:
    return _schedule(body, device, body.inputs)


@lru_cache(maxsize=512)
@confined()
def _schedule(body: Body, device: Device, inputs: object) -> Kernel:
    """`inputs` tells apart bodies that differ only in their typical sizes."""
    lowered = lower(body)
    example = typical(body, lowered.checks)
    outputs = tuple(Buffer(f"y{k}", tensor.dtype, tensor.shape) for k, tensor in enumerate(lowered.outputs))
    listed = stages(
        place(lowered, example, device), list(zip(lowered.outputs, outputs, strict=True)), example
    )
    listed = _needed(listed, outputs)
    planned = tuple(nests(listed, example, device))
    scratch = tuple(dict.fromkeys(stage.target.attr for stage in listed if stage.target.attr not in outputs))
    private = _private(planned, scratch, device)
    return Kernel(
        body, lowered.inputs, outputs, scratch, private, lowered.checks, planned, example, lowered.tensors
    )


def _needed(listed: Sequence[Stage], outputs: Sequence[Buffer]) -> list[Stage]:
    """A tensor may have been stored for a reader that then did without it."""
    needed = set(outputs)
    for stage in reversed(listed):
        if stage.target.attr in needed:
            needed |= stage.reads
    return [stage for stage in dict.fromkeys(listed) if stage.target.attr in needed]


def _private(planned: Sequence[Nest], scratch: Sequence[Buffer], device: Device) -> frozenset[Buffer]:
    def is_private(writer: Stage, nest: Nest) -> bool:
        buffer = writer.target.attr
        if buffer not in scratch or buffer.alias or (writer.fold and device is Device.CUDA):
            return False
        return not any(
            buffer in stage.reads for other in planned if other is not nest for stage in other.stages
        )

    return frozenset(
        stage.target.attr for nest in planned for stage in nest.links.values() if is_private(stage, nest)
    )
