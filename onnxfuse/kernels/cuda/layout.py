"""What a nest's CUDA source and its host code agree on: its variants, and its operands' layouts."""

from __future__ import annotations

from onnxfuse.kernels.dtypes import width
from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.nests import Nest
from onnxfuse.kernels.schedule import Kernel

# With more work than this, other warps hide a load's latency, and a second copy of the code only takes room.
HEAVY = 100
# Each takes a tile of shared memory.
MAX_ACROSS = 4
# The elements of a row, over all of a nest's operands, that one thread has registers for.
HELD = 64


def reduces(nest: Nest) -> bool:
    return any(stage.fold for stage in nest.stages)


def variants(nest: Nest) -> list[str]:
    """In the order that cuda.c counts them."""
    if reduces(nest):
        return ["held", "chunked", "streamed", "streamed64"]
    return ["packs", "elements", "elements64", *["tiles"] * bool(across(nest))]


def first_entry(kernel: Kernel, number: int) -> int:
    return sum(len(variants(nest)) for nest in kernel.nests[:number])


def uniform(nest: Nest) -> frozenset[Value]:
    """The loads that do not change among the elements that a thread holds at once."""
    return nest.steady(sorted(nest.reduced) if reduces(nest) else nest.long_axes[-1:])


def across(nest: Nest) -> list[Value]:
    """The loads that are transposed through shared memory."""
    return [] if reduces(nest) else [x for x in nest.loads if nest.is_across(x)][:MAX_ACROSS]


def depth(nest: Nest) -> int:
    """For each operand: the elements of a row that a thread holds, or else the packs it has in flight."""
    if reduces(nest):
        varying = len(set(nest.loads) - uniform(nest) - set(nest.links))
        return next((slots for slots in (16, 8) if slots * varying <= HELD), 4)
    return 1 if nest.work(nest.passes[0]) > HEAVY else 2


def lanes(nest: Nest) -> int:
    """As many elements as fill 16 bytes with the widest operand that moves in packs."""
    stored = [
        stage.target for each in nest.passes if not each.once for stage in each.stages if not stage.fold
    ]
    loaded = [x for x in nest.loads if x.attr and x not in uniform(nest)]
    filling = 16 // max((width(x.dtype) for x in stored + loaded), default=4)
    return min(filling, depth(nest)) if reduces(nest) else filling
