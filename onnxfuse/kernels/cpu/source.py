"""A kernel's loops as vector C. The one text is compiled once for each instruction set."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from onnxfuse.kernels.cpu.blocks import Block, needs_block
from onnxfuse.kernels.dtypes import F64, I64, width
from onnxfuse.kernels.ir import Value, work
from onnxfuse.kernels.schedule import Kernel
from onnxfuse.kernels.statements import formula, function, routines

# The least work in a function, and the least elements in a row, that gain from more registers to a value.
LONG_CHAIN, LONG_ROW = 15, 128
_PARAMETERS = "char *const *data, const int64_t *strides, int64_t rows, int64_t n, of_way way"


@dataclass(frozen=True)
class Loops:
    """A kernel's blocks, two for each pass of each nest. `head` sets their vectors' width.

    The first of the two serves any layout. The second relies on the expected one: it loads what is uniform
    once for each row, parts and joins interleaved channels, and reduces in registers. Each has a label, and
    no lines if the runtime's own loops do its work.
    """

    head: tuple[str, ...]
    blocks: tuple[tuple[str, tuple[str, ...]], ...]
    values: Sequence[Value] = field(compare=False)

    @cached_property
    def name(self) -> str:
        """From the content: kernels that differ only in their index maps share their loops."""
        return "loops_" + hashlib.sha256(repr((self.head, self.blocks)).encode()).hexdigest()[:16]


def cpu_source(kernel: Kernel) -> str:
    """For people to read."""
    return "\n".join([*formula(kernel.body), "", unit_source([cpu_loops(kernel)])])


@lru_cache(maxsize=512)
def cpu_loops(kernel: Kernel) -> Loops:
    nests = [nest for plan in kernel.plans for nest in plan.nests]
    values = [value for nest in nests for value in nest.values]
    head = (
        f"#define OF_WIDEST {_widest(values)}",
        *["#define OF_LONG_CHAINS"] * _has_long_chains(kernel.plans[-1]),
    )
    blocks = []
    for number, nest in enumerate(nests):
        for place, each in enumerate(nest.passes):
            for variant, expected in ("general", False), ("expected", True):
                lines = Block(nest, each, expected).lines() if needs_block(nest, each, expected) else []
                blocks.append((f"nest{number}_pass{place}_{variant}", tuple(lines)))
    return Loops(head, tuple(blocks), values)


def unit_source(unit: Sequence[Loops]) -> str:
    """Defines `NAME_<instruction set>`, a table of `of_block`s, for each of some loops with the same head."""
    lines = [*unit[0].head, '#include "channels.h"', ""]
    lines += routines([value for loops in unit for value in loops.values])
    names: dict[tuple[str, ...], str] = {(): "0"}
    for number, loops in enumerate(unit):
        for label, block in loops.blocks:
            if block not in names:
                names[block] = f"{label}_{number}" if number else label
                lines += function(f"static uint64_t {names[block]}({_PARAMETERS})", block)
        listed = ", ".join(names[block] for _, block in loops.blocks) or "0"
        lines += [f"const of_block OF_FOR_ISA({loops.name})[] = {{{listed}}};", ""]
    return "\n".join(lines)


def _widest(values: Sequence[Value]) -> int:
    """The bytes in a lane.

    Routines do not count, nor does int64 beside floats: float code needs those widths only here and there.
    The same goes for float64 where it is a small part of the work.
    """
    has_floats = any(value.dtype.is_floating_point() for value in values)
    is_rare = {I64: has_floats, F64: 4 * work(v for v in values if v.dtype == F64) < work(values)}
    return max((width(value.dtype) for value in values if not is_rare.get(value.dtype)), default=8)


def _has_long_chains(kernel: Kernel) -> bool:
    """Whether it mostly waits for the steps of polynomials, in rows that fill the widest vectors.

    A total in the same loop leaves no registers for more chains.
    """
    waiting = [
        (nest, each)
        for nest in kernel.nests
        for each in nest.passes
        if not each.once and any(value.op == "call" and work([value]) >= LONG_CHAIN for value in each.values)
    ]
    return bool(waiting) and all(
        nest.row >= LONG_ROW and not any(stage.fold for stage in each.stages) for nest, each in waiting
    )
