"""One pass over rows as the statements of a C function: kernel.h's `of_block`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxfuse.kernels.cpu.bundles import Seat, seats
from onnxfuse.kernels.dtypes import SHORT_NAMES, width
from onnxfuse.kernels.ir import Value, make
from onnxfuse.kernels.nests import MAX_CHANNELS, Nest, Pass
from onnxfuse.kernels.stages import Stage
from onnxfuse.kernels.statements import Statements, indented

type Pointers = Sequence[tuple[int, str]]


def needs_block(nest: Nest, each: Pass, expected: bool) -> bool:
    """A pass that computes nothing is left to the runtime's own loops, unless a block does better."""
    reduces = any(stage.fold for stage in each.stages)
    shuffles = any(seats(nest)[x].period for x in nest.operands)
    return (expected and (reduces or shuffles)) or any(stage.value.op != "load" for stage in each.stages)


class Block:
    """Its operands are the pass's own: loads, stores, and what it prefetches, each in the nest's order."""

    def __init__(self, nest: Nest, each: Pass, expected: bool) -> None:
        self._nest, self._each = nest, each
        self._statements = Statements(nest.traps)
        self._uniform = nest.uniform(each) if expected else nest.steady([])
        self._seats = seats(nest) if expected and not each.once else {x: Seat(x) for x in nest.operands}
        self._totals = {stage: stage.fold for stage in each.stages if expected and stage.fold}
        self._pointers = {x: f"in{k}" for k, x in enumerate(x for x in nest.loads if x in each.loads)}
        self._pointers |= {stage.target: f"out{k}" for k, stage in enumerate(each.stages)}

    def lines(self) -> list[str]:
        before, inside = (
            [line for value in place for line in self._declare(value)]
            for place in self._each.places(self._uniform)
        )
        ahead = {x: f"ahead{k}" for k, x in enumerate(self._nest.prefetched(self._each))}
        inside += [f"of_prefetch({SHORT_NAMES[x.dtype]}, {pointer});" for x, pointer in ahead.items()]
        stores = [stage for stage in self._each.stages if stage not in self._totals]
        inside += [line for stage in stores for line in self._store(stage)]
        pointers = list(enumerate([*self._pointers.values(), *ahead.values()]))
        if self._totals and not self._nest.reduces_rows:
            loop = self._by_columns(pointers, before + inside)
        else:
            loop = self._by_rows(pointers, before, inside + self._looks_ahead())
        return ["uint64_t faults = 0;", *loop, "return faults;"]

    def _looks_ahead(self) -> list[str]:
        """Later passes over the same rows find them in the cache. Those over columns may run apart."""
        nest = self._nest
        if self._each.once or (nest.reduces_rows and self._each is not nest.passes[0]):
            return []
        large = (x for x in self._pointers if x.attr and nest.elements(x) == math.prod(nest.sizes))
        return [
            f"of_look_ahead({SHORT_NAMES[x.dtype]}, {self._pointers[x]}, {self._seats[x].period or 1});"
            for x in large
            if self._seats[x].leader is x
        ]

    def _by_rows(self, pointers: Pointers, before: list[str], inside: list[str]) -> list[str]:
        after: list[str] = []
        for stage, fold in self._totals.items():
            total = self._total(stage, before)
            name, more = self._statements[total], self._computed(fold.combine(total, stage.value), inside)
            inside.append(f"of_update({name}, {more});")
            after.append(f"of_store_total({self._pointers[stage.target]}, {fold.value}, {name});")
        row = [*before, *self._for_each_vector(inside), *after]
        return [
            f"char {', '.join(f'*{pointer} = data[{k}]' for k, pointer in pointers)};",
            "for (int64_t row = 0; row < rows; row++) {",
            *indented([*row, f"{', '.join(f'{pointer} += strides[{k}]' for k, pointer in pointers)};"]),
            "}",
        ]

    def _by_columns(self, pointers: Pointers, inside: list[str]) -> list[str]:
        """Each vector of totals stays in registers for a band of rows.

        Those lie far apart, so that the next band goes on where each ended, as a CPU's prefetcher expects.
        A band is totalled on its own, which keeps a sum's error small.
        """
        before: list[str] = []
        after: list[str] = []
        for stage, fold in self._totals.items():
            total, pointer = self._total(stage, before), self._pointers[stage.target]
            name, more = self._statements[total], self._computed(fold.combine(total, stage.value), inside)
            inside.append(f"{name} = {more};")
            # The band's total is a new value to the statements after the loop.
            band, earlier = (make("param", total.dtype, (), (kind, stage)) for kind in ("band", "earlier"))
            self._statements.bind(band, name)
            identity = self._statements[fold.identity(total.dtype)]
            loaded = f"top ? of_load({SHORT_NAMES[total.dtype]}, {pointer}) : {identity}"
            after += self._statements.declare(earlier, loaded)
            after.append(f"of_store({pointer}, {self._computed(fold.combine(earlier, band), after)});")
        still = {self._pointers[stage.target] for stage in self._totals}
        moves = ", ".join(f"{pointer} += down{k}" for k, pointer in pointers if pointer not in still)
        lines = [
            f"char {', '.join(f'*{pointer} = top{k}' for k, pointer in pointers)};",
            *before,
            f"for (int64_t row = top; row < rows; row += bands, {moves or 0}) {{",
            *indented(inside),
            "}",
            *after,
        ]
        tops = ", ".join(f"*top{k} = data[{k}] + top * strides[{k}]" for k, _ in pointers)
        return [
            "const int64_t bands = of_parts(rows, OF_BAND);",
            f"const int64_t {', '.join(f'down{k} = bands * strides[{k}]' for k, _ in pointers)};",
            "for (int64_t top = 0; top < bands; top++) {",
            *indented([f"char {tops};", *self._for_each_vector(lines)]),
            "}",
        ]

    def _for_each_vector(self, lines: list[str]) -> list[str]:
        """A lane's share of a total must not depend on where the row lies in memory."""
        last = self._each.stages[-1].target
        aligns = not (self._totals or self._seats[last].period)
        anchor = f"{self._pointers[last]}, {width(last.dtype)}" if aligns else "0, 0"
        backwards = "way == OF_BACKWARDS" if self._each is self._nest.passes[-1] and not self._totals else "0"
        return [f"OF_FOR_EACH_VECTOR(n, {anchor}, {backwards},", *indented(lines), ")"]

    def _declare(self, value: Value) -> list[str]:
        if value.op != "load":
            return self._statements.declare(value)
        leader, place, period = self._seats[value]
        source = f"{SHORT_NAMES[value.dtype]}, {self._pointers[leader]}"
        if period == 1:
            return self._statements.declare(value, f"of_count({source})")
        if period:
            return self._statements.declare(value, f"of_load_channel({source}, {period}, {place})")
        macro = "of_uniform" if value in self._uniform else "of_load"
        return self._statements.declare(value, f"{macro}({source})")

    def _store(self, stage: Stage) -> list[str]:
        leader, place, period = self._seats[stage.target]
        if not period:
            macro = "of_stream" if self._each is self._nest.passes[-1] else "of_store"
            return [f"{macro}({self._pointers[leader]}, {self._statements[stage.value]});"]
        together = (other for other in self._each.stages if self._seats[other.target].leader is leader)
        channels = {self._seats[other.target].place: self._statements[other.value] for other in together}
        listed = ", ".join(channels[k % period] for k in range(MAX_CHANNELS))
        return [f"of_store_part({self._pointers[leader]}, {period}, {place}, {listed});"]

    def _total(self, stage: Stage, lines: list[str]) -> Value:
        """A variable for a stage's total, which is declared at the end of `lines`."""
        number, dtype = self._each.stages.index(stage), stage.value.dtype
        total = make("param", dtype, (), number)
        self._statements.bind(total, f"total{number}")
        identity = self._statements[self._totals[stage].identity(dtype)]
        lines.append(f"{SHORT_NAMES[dtype]} total{number} = {identity};")
        return total

    def _computed(self, value: Value, lines: list[str]) -> str:
        """The name of a value, which is computed at the end of `lines`."""
        lines += self._statements.compute([value])
        return self._statements[value]
