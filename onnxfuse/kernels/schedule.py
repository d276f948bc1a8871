"""From a body to its loop nests: lower it, choose what to store, write out the stages, and join them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from onnxfuse.devices import Device
from onnxfuse.errors import Unsupported, confined
from onnxfuse.format.body import Body
from onnxfuse.kernels import unrolling
from onnxfuse.kernels.example import Example, typical
from onnxfuse.kernels.ir import Buffer
from onnxfuse.kernels.lower import Lowered, lower
from onnxfuse.kernels.nesting import nests
from onnxfuse.kernels.nests import Nest
from onnxfuse.kernels.placement import place
from onnxfuse.kernels.stages import Stage, stages
from onnxfuse.kernels.tensors import Check, Tensor


@dataclass(frozen=True, eq=False)
class Kernel:
    """A `private` buffer serves one nest, which usually needs only a few rows of it at a time.

    `unrolled` is a faster plan for inputs that have the few sizes that it has compiled in.
    """

    body: Body
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    private: frozenset[Buffer]
    checks: tuple[Check, ...]
    nests: tuple[Nest, ...]
    example: Example
    tensors: tuple[Tensor, ...]
    unrolled: Kernel | None = None

    @property
    def plans(self) -> list[Kernel]:
        """The last is the one that the example takes."""
        return [self, self.unrolled] if self.unrolled else [self]


def schedule(body: Body, device: Device = Device.CPU) -> Kernel:
    return _schedule(body, device, body.inputs)


@lru_cache(maxsize=512)
@confined()
def _schedule(body: Body, device: Device, inputs: object) -> Kernel:
    """`inputs` tells apart bodies that differ only in their typical sizes."""
    lowered = lower(body)
    kernel = _planned(body, lowered, typical(body, lowered.checks), device, unrolls=False)
    assumed = unrolling.small_sizes(kernel.tensors, kernel.example) if device is Device.CPU else None
    if assumed is not None:
        with suppress(Unsupported), confined():
            lowered = unrolling.without_small_totals(lower(body, assumed))
            unrolled = _planned(body, lowered, kernel.example, device, unrolls=True)
            if unrolling.is_faster(unrolled.nests, kernel.nests):
                return replace(kernel, unrolled=unrolled) if assumed else unrolled
    return kernel


def _planned(body: Body, lowered: Lowered, example: Example, device: Device, unrolls: bool) -> Kernel:
    def sharing(tensor: Tensor) -> int:
        return unrolling.channels(tensor.shape, example)[1] if unrolls else 1

    outputs = tuple(Buffer(f"y{k}", tensor.dtype, tensor.shape) for k, tensor in enumerate(lowered.outputs))
    placement = place(lowered, example, device, sharing)
    listed = _needed(stages(placement, list(zip(lowered.outputs, outputs, strict=True)), example), outputs)
    if unrolls:
        listed = [part for stage in listed for part in unrolling.by_channel(stage, example)]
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
