"""A kernel's host code, for every back end: it checks the shapes, allocates, and runs each nest."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnxfuse.kernels.dtypes import I64, width
from onnxfuse.kernels.functions.basic import equal, select
from onnxfuse.kernels.ir import Buffer, Value, const
from onnxfuse.kernels.lower import ONE
from onnxfuse.kernels.schedule import Kernel, Nest, computed
from onnxfuse.kernels.statements import Statements, formula, function, indented, quoted

ZERO = const(0, I64)


def prologue(kernel: Kernel, name: str) -> list[str]:
    """Defines a function that takes an `of_call` and returns 0 unless it fails."""
    statements = Statements()
    lines = _inputs(kernel, statements)
    for check in kernel.checks:
        lines += statements.compute([check.holds, *check.sizes])
        message = quoted(check.message.replace("{}", "%lld"))
        sizes = "".join(f", (long long){statements[size]}" for size in check.sizes)
        lines.append(f"if (!{statements[check.holds]}) return of_fail(call, {check.step}, {message}{sizes});")

    for number, buffer in enumerate(kernel.outputs):
        lines += statements.compute(buffer.shape)
        shape = f"{_array(statements, buffer.shape)}, {len(buffer.shape)}"
        lines.append(f"void *const {buffer.name} = call->allocate(call, {number}, {shape});")
        lines.append("if (call->failed) return 1;")
    for buffer in kernel.scratch:
        count = _product(buffer.shape)
        lines += statements.compute([count])
        lines.append(
            f"void *const {buffer.name} = of_scratch(call, {statements[count]}, {width(buffer.dtype)});"
        )

    for number, nest in enumerate(kernel.nests):
        lines += _run(nest, number, statements)
    head = f"static int {name}(of_call *call)"
    return [*formula(kernel.body), *function(head, [*lines, "return call->failed;"])]


def _inputs(kernel: Kernel, statements: Statements) -> list[str]:
    lines = []
    for number, buffer in enumerate(kernel.inputs):
        reader = next(k for k, step in enumerate(kernel.body.steps) if number in step.operands)
        lines.append(f"if (!of_has_rank(call, {number}, {len(buffer.shape)}, {reader})) return 1;")
        lines.append(f"void *const {buffer.name} = call->inputs[{number}].data;")
        for position, size in enumerate(buffer.shape):
            lines += statements.declare(size, f"call->inputs[{number}].shape[{position}]")
    return lines


def _run(nest: Nest, number: int, statements: Statements) -> list[str]:
    name = f"nest{number}"
    under = [computed([store.value]) for store in nest.stores]
    roles = []
    operands: list[tuple[Buffer, list[Value]]] = []
    for value in nest.loads:
        feeds = sum(1 << k for k, values in enumerate(under) if value in values)
        layout = ", .uniform = 1" if value in nest.uniform else ", .dense = 1" * (value in nest.dense)
        roles.append(f"{{.width = {width(value.dtype)}, .feeds = {feeds:#x}{layout}}},")
        operands.append((value.attr, _strides(value, nest.rank)))
    for store, values in zip(nest.stores, under, strict=True):
        traps = sum({1 << value.attr[0] for value in values if value.op == "trap"})
        roles.append(f"{{.width = {width(store.value.dtype)}, .dense = 1, .traps = {traps:#x}}},")
        operands.append((store.buffer, _padded(store.buffer, nest.rank)))

    errors = dict(value.attr for value in nest.values if value.op == "trap")
    listed = ", ".join(f"[{step}] = {quoted(message)}" for step, message in errors.items())
    facts = {
        "number": number,
        "rank": nest.rank,
        "loads": len(nest.loads),
        "stores": len(nest.stores),
        "work": nest.work,
        "depth": nest.depth,
        "roles": f"{name}_roles",
        "errors": f"{name}_errors" if errors else 0,
    }
    return [
        *statements.compute(value for _, values in operands for value in values),
        f"static const of_role {name}_roles[] = {{",
        *indented(roles),
        "};",
        *([f"static const char *const {name}_errors[] = {{{listed}}};"] if errors else []),
        f"static const of_nest {name} = {{{', '.join(f'.{key} = {fact}' for key, fact in facts.items())}}};",
        f"of_run(call, &{name}, (const of_operand[]){{",
        *indented(f"{{{buffer.name}, {_array(statements, axes)}}}," for buffer, axes in operands),
        "});",
    ]


def _strides(load: Value, rank: int) -> list[Value]:
    """How many elements a load moves by along each axis of its nest."""
    strides, shape = [ZERO] * rank, load.attr.shape
    for position, index in enumerate(load.args):
        strides[index.attr] = select(equal(shape[position], 1), ZERO, _product(shape[position + 1 :]))
    return strides


def _padded(buffer: Buffer, rank: int) -> list[Value]:
    return [ONE] * (rank - len(buffer.shape)) + list(buffer.shape)


def _product(sizes: Iterable[Value]) -> Value:
    first, *others = [size for size in sizes if size is not ONE][::-1] or [ONE]
    return math.prod(others, start=first)


def _array(statements: Statements, values: Iterable[Value]) -> str:
    return f"(const i64[]){{{', '.join(statements[value] for value in values) or 0}}}"
