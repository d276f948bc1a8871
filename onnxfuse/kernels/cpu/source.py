"""A kernel's loops as vector C. The one text is compiled once for each instruction set."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfuse.kernels.dtypes import SHORT_NAMES, width
from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.schedule import Kernel, Nest
from onnxfuse.kernels.statements import Statements, formula, function, indented, routines


def cpu_source(kernel: Kernel) -> str:
    """Defines `NAME_<instruction set>`, a table with an `of_block` for each variant of each nest."""
    values = [value for nest in kernel.nests for value in nest.values]
    # The first block of a nest relies on its uniform loads. The second has none, and serves any shapes.
    table = [
        (f"nest{number}_{'hoisted' if uniform else 'general'}", nest, uniform)
        for number, nest in enumerate(kernel.nests)
        for uniform in (nest.uniform, frozenset())
    ]
    lines = [
        *formula(kernel.body),
        "",
        f"#define OF_WIDEST {_widest(values)}",
        '#include "vector.h"',
        "",
        *routines(values),
    ]
    for name, nest, uniform in dict.fromkeys(table):
        head = f"static uint64_t {name}(char *const *data, const int64_t *strides, int64_t rows, int64_t n)"
        lines += function(head, _block(nest, uniform))
    blocks = [name for name, _, _ in table]
    lines.append(f"const of_block OF_FOR_ISA({kernel.body.name})[] = {{{', '.join(blocks)}}};")
    return "\n".join(lines) + "\n"


def _widest(values: Sequence[Value]) -> int:
    """The bytes in a lane. Routines do not count: float32 functions use float64 only here and there."""
    return max(width(value.dtype) for value in values)


def _block(nest: Nest, uniform: frozenset[Value]) -> list[str]:
    statements = Statements()
    operands = [value.attr for value in nest.loads] + [store.buffer for store in nest.stores]
    pointers = [f"{buffer.name}_{number}" for number, buffer in enumerate(operands)]

    def declare(value: Value) -> list[str]:
        if value.op != "load":
            return statements.declare(value)
        macro, pointer = "of_uniform" if value in uniform else "of_load", pointers[nest.loads.index(value)]
        return statements.declare(value, f"{macro}({SHORT_NAMES[value.dtype]}, {pointer})")

    before, inside = ([line for value in place for line in declare(value)] for place in nest.places(uniform))
    targets = zip(pointers[len(nest.loads) :], nest.stores, strict=True)
    inside += [f"of_store({pointer}, {statements[store.value]});" for pointer, store in targets]
    row = [
        *(f"char *const {pointer} = data[{k}] + row * strides[{k}];" for k, pointer in enumerate(pointers)),
        *before,
        f"OF_FOR_EACH_VECTOR(n, {pointers[-1]}, {width(nest.stores[-1].value.dtype)},",
        *indented(inside),
        ")",
    ]
    return [
        "uint64_t faults = 0;",
        "for (int64_t row = 0; row < rows; row++) {",
        *indented(row),
        "}",
        "return faults;",
    ]
