"""A kernel's loops as vector C. The one text is compiled once for each instruction set."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from onnxfuse.kernels.dtypes import I64, SHORT_NAMES, width
from onnxfuse.kernels.ir import Value, make, with_routines, work
from onnxfuse.kernels.nests import Nest, Pass
from onnxfuse.kernels.schedule import Kernel
from onnxfuse.kernels.statements import Statements, formula, function, indented, routines

# The least work in a function, and the least elements in a row, that gain from more registers to a value.
LONG_CHAIN, LONG_ROW = 15, 128
_PARAMETERS = "char *const *data, const int64_t *strides, int64_t rows, int64_t n, int streams"


class Loops(NamedTuple):
    """Named by their content: kernels that differ only in their index maps share them."""

    name: str
    source: str


def cpu_source(kernel: Kernel) -> str:
    """For people to read."""
    return "\n".join([*formula(kernel.body), "", cpu_loops(kernel).source])


@lru_cache(maxsize=512)
def cpu_loops(kernel: Kernel) -> Loops:
    """Defines `NAME_<instruction set>`, a table with two `of_block`s for each pass of each nest.

    The first serves any layout. The second relies on the expected one: it loads what is uniform once for each
    row, and reduces rows in registers, or columns into one row. A pass that computes nothing is left to
    the runtime's own loops.
    """
    values = [value for nest in kernel.nests for value in nest.values]
    lines = [f"#define OF_WIDEST {_widest(values)}", *["#define OF_LONG_CHAINS"] * _has_long_chains(kernel)]
    lines += ['#include "vector.h"', "", *routines(values)]
    names: dict[tuple[str, ...], str] = {}
    table = []
    for number, nest in enumerate(kernel.nests):
        for place, each in enumerate(nest.passes):
            for variant, expected in ("general", False), ("expected", True):
                sums_rows = expected and nest.reduces_rows and any(stage.fold for stage in each.stages)
                if not sums_rows and all(stage.value.op == "load" for stage in each.stages):
                    table.append("0")
                    continue
                block = tuple(_block(nest, each, nest.uniform(each) if expected else frozenset(), expected))
                if block not in names:
                    names[block] = f"nest{number}_pass{place}_{variant}"
                    lines += function(f"static uint64_t {names[block]}({_PARAMETERS})", block)
                table.append(names[block])
    listed = ", ".join(table) or "0"
    name = "loops_" + hashlib.sha256("\n".join([*lines, listed]).encode()).hexdigest()[:16]
    return Loops(name, "\n".join([*lines, f"const of_block OF_FOR_ISA({name})[] = {{{listed}}};", ""]))


def _widest(values: Sequence[Value]) -> int:
    """The bytes in a lane.

    Routines do not count, nor does int64 beside floats: float code needs those widths only here and there.
    """
    has_floats = any(value.dtype.is_floating_point() for value in values)
    return max((width(v.dtype) for v in values if not (has_floats and v.dtype == I64)), default=8)


def _has_long_chains(kernel: Kernel) -> bool:
    """Whether it mostly waits for the steps of polynomials, in rows that fill the widest vectors.

    A total or a branch in the same loop leaves no registers for more chains.
    """
    waiting = [
        (nest, each)
        for nest in kernel.nests
        for each in nest.passes
        if not each.once and any(value.op == "call" and work([value]) >= LONG_CHAIN for value in each.values)
    ]
    return bool(waiting) and all(
        any(nest.sizes[axis] >= LONG_ROW for axis in nest.long_axes[-1:])
        and not any(stage.fold for stage in each.stages)
        and not any(value.op == "rare" for value in with_routines(each.values))
        for nest, each in waiting
    )


def _block(nest: Nest, each: Pass, uniform: frozenset[Value], folds: bool) -> list[str]:
    """Its operands are the pass's own: loads, stores, and what it prefetches, each in the nest's order."""
    statements = Statements(nest.traps)
    loads = [value for value in nest.loads if value in each.loads]
    pointers = [f"in{k}" for k in range(len(loads))] + [f"out{k}" for k in range(len(each.stages))]

    def declare(value: Value) -> list[str]:
        if value.op != "load":
            return statements.declare(value)
        macro = "of_uniform" if value in uniform else "of_load"
        return statements.declare(
            value, f"{macro}({SHORT_NAMES[value.dtype]}, {pointers[loads.index(value)]})"
        )

    before, inside = ([line for value in place for line in declare(value)] for place in each.places(uniform))
    for k, x in enumerate(nest.prefetched(each)):
        pointers.append(f"ahead{k}")
        inside.append(f"of_prefetch({SHORT_NAMES[x.dtype]}, ahead{k});")
    after, anchor = [], "0, 1"
    for k, stage in enumerate(each.stages):
        if not (folds and stage.fold):
            macro = "of_stream" if each is nest.passes[-1] else "of_store"
            inside.append(f"{macro}(out{k}, {statements[stage.value]});")
            anchor = f"out{k}, {width(stage.value.dtype)}"
            continue
        dtype, fold = SHORT_NAMES[stage.value.dtype], stage.fold.value
        total = make("param", stage.value.dtype, (), k)
        statements.bind(total, f"total{k}")
        combined, identity = (
            stage.fold.combine(total, stage.value),
            statements[stage.fold.identity(total.dtype)],
        )
        if nest.reduces_rows:
            before.append(f"{dtype} total{k} = {identity};")
            inside += [*statements.compute([combined]), f"of_update(total{k}, {statements[combined]});"]
            after.append(f"of_store_total(out{k}, {fold}, total{k});")
        else:
            inside.append(f"const {dtype} total{k} = row ? of_load({dtype}, out{k}) : {identity};")
            inside += [*statements.compute([combined]), f"of_store(out{k}, {statements[combined]});"]
    row = [
        *before,
        # A lane's share of a total must not depend on where the row lies in memory.
        f"OF_FOR_EACH_VECTOR(n, {'0, 1' if after else anchor},",
        *indented(inside),
        ")",
        *after,
        f"{', '.join(f'{pointer} += strides[{k}]' for k, pointer in enumerate(pointers))};",
    ]
    return [
        "uint64_t faults = 0;",
        f"char {', '.join(f'*{pointer} = data[{k}]' for k, pointer in enumerate(pointers))};",
        "for (int64_t row = 0; row < rows; row++) {",
        *indented(row),
        "}",
        "return faults;",
    ]
