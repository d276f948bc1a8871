"""Loop nests: stages of one expected shape, with their axes lined up, in passes over the same rows.

All of it is planned for an example. The runtime holds each nest against the real sizes, and runs its stages
one by one if they do not agree, so a wrong expectation costs only time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxfuse.kernels.ir import Value, computed, loads, work
from onnxfuse.kernels.stages import Stage

# As in tiling.c. Shuffles part and join up to MAX_CHANNELS, and channels.h allows no more.
SHORT_ROW, SHORT_REDUCED_ROW, MAX_CHANNELS = 32, 16, 4


@dataclass(frozen=True)
class Pass:
    """Stages that share a loop. If `once`, they have one element for each row that the nest reduces."""

    stages: tuple[Stage, ...]
    once: bool

    @cached_property
    def values(self) -> list[Value]:
        return computed(stage.value for stage in self.stages)

    @cached_property
    def loads(self) -> list[Value]:
        return loads(stage.value for stage in self.stages)

    @cached_property
    def operands(self) -> list[Value]:
        return self.loads + [stage.target for stage in self.stages]

    def places(self, uniform: frozenset[Value]) -> tuple[list[Value], list[Value]]:
        """The values computed before the inner loop, and those computed in it."""
        inside: dict[Value, None] = {}
        for value in self.values:
            if value not in uniform if value.op == "load" else any(arg in inside for arg in value.args):
                inside[value] = None
        return [value for value in self.values if value not in inside], list(inside)


@dataclass(frozen=True, eq=False)
class Nest:
    """Its axes run from the outermost to the innermost. `sizes`, `offsets` and `strides` are the example's.

    `links` has, for each load of what an earlier pass wrote, the stage that did.
    """

    passes: tuple[Pass, ...]
    sizes: tuple[int, ...]
    offsets: dict[Value, int]
    strides: dict[Value, tuple[int, ...]]
    reduced: frozenset[int]
    links: dict[Value, Stage]

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @cached_property
    def stages(self) -> list[Stage]:
        return [stage for each in self.passes for stage in each.stages]

    @cached_property
    def values(self) -> list[Value]:
        return computed(stage.value for stage in self.stages)

    @cached_property
    def loads(self) -> list[Value]:
        return loads(stage.value for stage in self.stages)

    @cached_property
    def traps(self) -> list[Value]:
        return [value for value in self.values if value.op == "trap"]

    @cached_property
    def operands(self) -> list[Value]:
        return self.loads + [stage.target for stage in self.stages]

    @cached_property
    def long_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.sizes) if size != 1]

    @property
    def reduces_rows(self) -> bool:
        """Whether the innermost axis is expected to be a reduced one."""
        return bool(self.reduced.intersection(self.long_axes[-1:]))

    @property
    def row(self) -> int:
        """The elements in a row, with the axes that the runtime is expected to merge."""
        axes, length = self.long_axes[::-1], 1
        for axis in axes:
            if any(strides[axis] != length * strides[axes[0]] for strides in self.strides.values()):
                break
            length *= self.sizes[axis]
        return length

    def steady(self, axes: Sequence[int]) -> frozenset[Value]:
        """The loads that are expected not to change along these axes."""
        return frozenset(
            x for x in self.loads if len(x.args) == 1 or (axes and not any(self.strides[x][k] for k in axes))
        )

    def uniform(self, each: Pass) -> frozenset[Value]:
        """The loads that a CPU makes once for each row."""
        return self.steady([] if each.once else self.long_axes[-1:]).intersection(each.loads)

    def elements(self, operand: Value) -> int:
        """How many it is expected to touch."""
        is_once = all(each.once for each in self.passes if operand in each.operands)
        walked = (k for k, stride in enumerate(self.strides[operand]) if stride)
        return math.prod(self.sizes[k] for k in walked if not (is_once and k in self.reduced))

    def is_dense(self, operand: Value) -> bool:
        expected = (math.prod(self.sizes[k + 1 :]) for k in self.long_axes)
        return bool(operand.attr) and all(
            self.strides[operand][k] == s for k, s in zip(self.long_axes, expected, strict=True)
        )

    def is_across(self, operand: Value) -> bool:
        """Whether it is expected to be contiguous along another axis than the innermost."""
        strides = [abs(self.strides[operand][k]) for k in self.long_axes]
        return bool(operand.attr) and 1 in strides[:-1] and strides[-1] > 1

    def prefetched(self, each: Pass) -> list[Value]:
        """What a pass asks the CPU's cache for as it goes, so that memory is not idle while it computes."""
        return [x for x in self.operands if self._prefetchers.get(x) is each and self.is_dense(x)]

    @cached_property
    def _prefetchers(self) -> dict[Value, Pass]:
        """The busiest of the later passes asks for the next rows or columns that the first will load.

        The busiest of the earlier ones asks for those that the last will store.
        """
        full = [each for each in self.passes if not each.once]
        if len(full) < 2:
            return {}
        loaded = dict.fromkeys(full[0].loads, max(full[1:], key=self.work))
        return loaded | dict.fromkeys((x.target for x in full[-1].stages), max(full[:-1], key=self.work))

    def work(self, each: Pass) -> int:
        """The cost of one element, in float32 additions."""
        return work(each.places(self.uniform(each))[1]) + len(each.loads) + len(each.stages)
