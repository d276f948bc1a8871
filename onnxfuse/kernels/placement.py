"""Which tensors are stored. Every other is computed afresh in each loop that needs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from onnxfuse.devices import Device
from onnxfuse.kernels.dtypes import in_memory, in_registers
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


def place(lowered: Lowered, example: Example, device: Device, sharing: Callable[[Tensor], int]) -> Placement:
    """`sharing` says how many of a tensor's elements are computed together, and share what they repeat."""
    readers = _readers(lowered)
    tensors = [tensor for tensor in lowered.tensors if tensor in readers]
    placement = Placement(tensors, _levels(tensors), set(), set())
    costs = dict(_costs(tensors, example, ()))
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
            is_costly = costs[tensor] >= _worth_storing(tensor, level, example)
            if is_costly and _is_repeated(tensor, readers[tensor], example, sharing):
                placement.stored.add(tensor)
            elif len({level for level, _ in own}) > 1 and costs[tensor] >= _worth_keeping(tensor, lowered):
                placement.kept.add(tensor)
                own = {loop for loop in own if loop[0] == level} | {(level, False)}
        for operand in tensor.operands:
            loops[operand] |= {(level, False)} if tensor in placement.stored else own
    # What follows a kept tensor has become cheaper.
    for tensor, cost in _costs(tensors, example, placement.kept):
        if cost < _worth_keeping(tensor, lowered):
            placement.kept.discard(tensor)
    return placement


def _readers(lowered: Lowered) -> dict[Tensor, list[Tensor]]:
    """For each tensor that the outputs need."""
    readers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in lowered.outputs}
    for tensor in reversed(lowered.tensors):
        for operand in tensor.operands if tensor in readers else ():
            readers.setdefault(operand, []).append(tensor)
    return readers


def _levels(tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    levels: dict[Tensor, int] = {}
    for tensor in tensors:
        levels[tensor] = max((levels[x] for x in tensor.operands), default=0) + (tensor.op == "reduce")
    return levels


def _costs(
    tensors: Sequence[Tensor], example: Example, loaded: Container[Tensor]
) -> Iterator[tuple[Tensor, float]]:
    """The work for each element of a tensor, with all that a loop would compute on the way to it."""
    elements = {tensor: max(example.count(tensor.shape), 1) for tensor in tensors}

    def share(part: Tensor, tensor: Tensor) -> float:
        """What is smaller is hoisted, or stored on its own account. A row is loaded each time."""
        is_row = part.op == "input" and example.count(part.shape[-1:]) > 1
        return 1 if is_row else min(elements[part] / elements[tensor], 1)

    cones: dict[Tensor, dict[Tensor, int]] = {}
    for tensor in tensors:
        cones[tensor] = {tensor: _work(tensor)}
        for operand in () if tensor.op == "reduce" else tensor.streamed:
            cones[tensor] |= {operand: 1} if operand in loaded else cones[operand]
        yield tensor, sum(work * share(part, tensor) for part, work in cones[tensor].items())


def _is_repeated(
    tensor: Tensor, readers: Sequence[Tensor], example: Example, sharing: Callable[[Tensor], int]
) -> bool:
    views = sum(example.count(reader.shape) for reader in readers if reader.op == "view")
    maps = (example.count(reader.shape) // sharing(reader) for reader in readers if reader.op == "map")
    return max([views, *maps]) >= 2 * max(example.count(tensor.shape), 1)


def _worth_storing(tensor: Tensor, level: int, example: Example) -> int:
    """One number for each row is computed outside the inner loop, and would need a nest of its own."""
    return WORTH_STORING if not level and example.count(tensor.shape[-1:]) == 1 else WORTH_KEEPING


def _worth_keeping(tensor: Tensor, lowered: Lowered) -> int:
    """An output is written anyway."""
    return 2 if tensor in lowered.outputs else WORTH_KEEPING


def _work(tensor: Tensor) -> int:
    """For one element, in float32 additions.

    A reduction is only loaded, an input may need decoding, and a take loads lane by lane.
    """
    if tensor.op == "map":
        return int(tensor.attr.work)
    if tensor.op == "input":
        return 1 if in_memory(tensor.dtype) == in_registers(tensor.dtype) else 2
    return {"reduce": 1, "index": 2, "take": 8}.get(tensor.op, 0)
