"""Which tensors are stored. Every other is computed afresh in each loop that needs it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from onnxfuse.devices import Device
from onnxfuse.kernels.example import Example
from onnxfuse.kernels.lower import Lowered
from onnxfuse.kernels.tensors import Tensor

# The work for each element above which loading a value beats computing it again: where computing it is
# seldom repeated, and where it is repeated in an inner loop.
WORTH_STORING = 10
WORTH_KEEPING = 5


@dataclass(frozen=True)
class Placement:
    """`tensors` are those that the outputs need, each after its operands.

    A tensor's level is how many reductions must finish before it can start. A tensor in `kept` is stored for
    the levels after its own; one in `stored`, for all.
    """

    tensors: list[Tensor]
    level: dict[Tensor, int]
    stored: set[Tensor]
    kept: set[Tensor]


def place(lowered: Lowered, example: Example, device: Device) -> Placement:
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in reversed(lowered.tensors):
        if tensor in readers or tensor in lowered.outputs:
            for operand in tensor.operands:
                readers[operand].append(tensor)
    tensors = [tensor for tensor in lowered.tensors if tensor in readers or tensor in lowered.outputs]
    placement = Placement(tensors, {}, set(), set())
    elements = {tensor: max(example.count(tensor.shape), 1) for tensor in tensors}
    # Each tensor, with all that a loop would compute on the way to it.
    cones: dict[Tensor, frozenset[Tensor]] = {}
    for tensor in tensors:
        before = (placement.level[operand] for operand in tensor.operands)
        placement.level[tensor] = max(before, default=0) + (tensor.op == "reduce")
        inlined = () if tensor.op == "reduce" else tensor.streamed
        cones[tensor] = frozenset([tensor]).union(*(cones[operand] for operand in inlined))

    def cost(tensor: Tensor) -> float:
        """What is smaller than the tensor is hoisted, or stored on its own account."""
        return sum(_work(part) * min(elements[part] / elements[tensor], 1) for part in cones[tensor])

    def is_repeated(tensor: Tensor) -> bool:
        views = sum(elements[reader] for reader in readers[tensor] if reader.op == "view")
        maps = (elements[reader] for reader in readers[tensor] if reader.op == "map")
        return max([views, *maps]) >= 2 * elements[tensor]

    # The loops that would compute each tensor: their levels, and whether they reduce.
    loops: dict[Tensor, set[tuple[int, bool]]] = defaultdict(set)
    for tensor in reversed(tensors):
        level, own = placement.level[tensor], loops[tensor]
        if tensor in lowered.outputs:
            own.add((level, False))
        if tensor.op == "reduce":
            own = {(level - 1, True)}
        elif tensor.op == "join" and any(reduces for _, reduces in own):
            placement.stored.add(tensor)
        # On a GPU, another nest is another launch, and arithmetic hides behind the memory traffic.
        elif device is Device.CPU and tensor.operands:
            if is_repeated(tensor) and cost(tensor) >= _worth_storing(tensor, level, example):
                placement.stored.add(tensor)
            elif len({level for level, _ in own}) > 1 and cost(tensor) >= _worth_keeping(tensor, lowered):
                placement.kept.add(tensor)
                own = {loop for loop in own if loop[0] == level} | {(level, False)}
        for operand in tensor.operands:
            loops[operand] |= {(level, False)} if tensor in placement.stored else own
    return placement


def _worth_storing(tensor: Tensor, level: int, example: Example) -> int:
    """One number for each row is computed outside the inner loop, and would need a nest of its own."""
    return WORTH_STORING if not level and example.count(tensor.shape[-1:]) == 1 else WORTH_KEEPING


def _worth_keeping(tensor: Tensor, lowered: Lowered) -> int:
    """An output is written anyway."""
    return 2 if tensor in lowered.outputs else WORTH_KEEPING


def _work(tensor: Tensor) -> int:
    """For one element, in float32 additions. A reduction is only loaded; a take loads lane by lane."""
    if tensor.op == "map":
        return int(tensor.attr.work)
    return {"input": 1, "reduce": 1, "index": 2, "take": 8}.get(tensor.op, 0)
