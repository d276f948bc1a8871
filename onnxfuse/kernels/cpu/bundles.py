"""Operands that are expected to lie together, as the pieces of a Split or a Concat of channels do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.nests import MAX_CHANNELS, Nest


class Seat(NamedTuple):
    """An operand starts `place` elements after its `leader`.

    With a `period`, that many take turns in memory. Without one, it is just its leader again.
    An index with a period of 1 counts up along a row, from a number that is all a block needs to load.
    """

    leader: Value
    place: int = 0
    period: int = 0


@lru_cache(maxsize=64)
def seats(nest: Nest) -> dict[Value, Seat]:
    """One for each operand. Those of a nest that reduces all lead themselves."""
    found = {x: Seat(x) for x in nest.operands}
    if not nest.long_axes:
        return found
    found |= {x: Seat(x, 0, 1) for x in nest.loads if not x.attr and nest.strides[x][nest.long_axes[-1]] == 1}
    if len(nest.passes) > 1 or any(stage.fold for stage in nest.stages):
        return found
    alike = defaultdict(list)
    for x in sorted((x for x in nest.operands if x.attr), key=nest.offsets.__getitem__):
        alike[x in nest.loads, x.attr, tuple(nest.strides[x][axis] for axis in nest.long_axes)].append(x)
    for (are_loads, _, strides), operands in alike.items():
        while operands:
            bundle = _interleaved(nest, operands, strides[-1], are_loads) or _repeated(
                nest, operands, are_loads
            )
            found |= bundle
            operands = [x for x in operands if x not in bundle]
    return found


def _interleaved(nest: Nest, operands: Sequence[Value], period: int, are_loads: bool) -> dict[Value, Seat]:
    """Loads may skip a channel in the middle. At an end, it might lie outside the tensor."""
    if not 2 <= period <= MAX_CHANNELS:
        return {}
    leader = operands[0]
    places = {x: place for x in operands if (place := nest.offsets[x] - nest.offsets[leader]) < period}
    is_whole = period - 1 in places.values() if are_loads else list(places.values()) == list(range(period))
    return {x: Seat(leader, place, period) for x, place in places.items() if is_whole}


def _repeated(nest: Nest, operands: Sequence[Value], are_loads: bool) -> dict[Value, Seat]:
    leader = operands[0]
    same = [x for x in operands if nest.offsets[x] == nest.offsets[leader]] if are_loads else [leader]
    return dict.fromkeys(same, Seat(leader))
