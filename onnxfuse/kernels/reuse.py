"""Which outputs may be written over an input, which saves fetching their memory into the cache."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfuse.kernels.ir import Buffer
from onnxfuse.kernels.schedule import Kernel
from onnxfuse.kernels.sizes import ZERO, dense, sources, strides_of


def in_place(kernels: Sequence[Kernel]) -> list[tuple[int, int]]:
    """Pairs of an input and an output, by number, that are safe in each of one body's schedules.

    The caller gives the two the same memory only if they have the same size.
    """
    pairs: dict[int, int] = {}
    for y in range(len(kernels[0].outputs)):
        free = (x for x in range(len(kernels[0].inputs)) if x not in pairs)
        safe = (
            x
            for x in free
            if all(_is_safe(kernel, kernel.inputs[x], kernel.outputs[y]) for kernel in kernels)
        )
        if (x := next(safe, None)) is not None:
            pairs[x] = y
    return list(pairs.items())


def _is_safe(kernel: Kernel, x: Buffer, y: Buffer) -> bool:
    """From y's nest onwards, each element of x is read only on the way to writing the same one of y."""
    stages = [(nest, stage) for nest in kernel.nests for stage in nest.stages]
    writers = [place for place, (_, stage) in enumerate(stages) if stage.target.attr == y]
    is_aliased = any(buffer.alias and buffer.alias[1] == x for buffer in kernel.scratch)
    if x.dtype != y.dtype or len(writers) != 1 or is_aliased:
        return False
    nest, store = stages[writers[0]]
    reads = [value for value in nest.values if value.attr == x]
    if (
        len(reads) != 1
        or store.fold
        or store.value is reads[0]
        or any(x in s.reads for _, s in stages[writers[0] + 1 :])
    ):
        return False
    # Both are walked whole and in order, along the same axes. Then equal sizes mean equal strides.
    if reads[0].op != "load" or reads[0].args[0] is not ZERO or store.target.args[0] is not ZERO:
        return False
    moves = zip(strides_of(reads[0], nest.rank), strides_of(store.target, nest.rank), strict=True)
    walked = {pair for pair in moves if pair != (ZERO, ZERO)}
    return (
        len(x.shape) == len(y.shape)
        and walked == set(zip(dense(x.shape), dense(y.shape), strict=True))
        and _grows(x, y)
    )


def _grows(x: Buffer, y: Buffer) -> bool:
    """Whether y's shape is x's, or a broadcast of it."""
    return all(own in sources(size) for own, size in zip(x.shape, y.shape, strict=True))
