"""A kernel's host code, for every back end: it checks the shapes, allocates, and runs each nest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxfuse.devices import Device
from onnxfuse.kernels.cpu.bundles import seats
from onnxfuse.kernels.cuda import layout
from onnxfuse.kernels.dtypes import I64, SHORT_NAMES, width
from onnxfuse.kernels.example import variables
from onnxfuse.kernels.ir import Value, make
from onnxfuse.kernels.lower import first_reader
from onnxfuse.kernels.nests import Nest
from onnxfuse.kernels.schedule import Kernel
from onnxfuse.kernels.sizes import ZERO, choose, count, strides_of
from onnxfuse.kernels.statements import Statements, formula, function, indented, quoted


def prologue(kernel: Kernel, name: str, device: Device) -> list[str]:
    """Defines a function that takes an `of_call` and returns 0 unless it fails."""
    lines, own = formula(kernel.body), _statements(kernel, device, 0)
    if kernel.unrolled:
        first = 2 * sum(len(nest.passes) for nest in kernel.nests)
        unrolled = _statements(kernel.unrolled, device, first)
        lines += function(f"static int {name}_unrolled(of_call *call)", unrolled)
        own.insert(0, f"if ({' && '.join(_assumptions(kernel.unrolled))}) return {name}_unrolled(call);")
    return lines + function(f"static int {name}(of_call *call)", own)


def _assumptions(kernel: Kernel) -> Iterator[str]:
    for number, buffer in enumerate(kernel.inputs):
        fixed = {axis: size.number for axis, size in enumerate(buffer.shape) if size.op == "const"}
        if fixed:
            yield f"call->inputs[{number}].rank == {len(buffer.shape)}"
        yield from (f"call->inputs[{number}].shape[{axis}] == {size}" for axis, size in fixed.items())


def _statements(kernel: Kernel, device: Device, first: int) -> list[str]:
    """`first` is the number of the plan's first block on a CPU."""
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
        lines.append(f"const i64 {buffer.name} = (intptr_t)call->allocate(call, {number}, {shape});")
        lines.append("if (call->failed) return 1;")
    for buffer in kernel.scratch:
        elements = choose(buffer.alias[0], ZERO, count(buffer.shape)) if buffer.alias else count(buffer.shape)
        lines += statements.compute([elements, *(buffer.alias or ())[:1]])
        memory = f"of_scratch(call, {statements[elements]}, {width(buffer.dtype)})"
        if buffer.alias:
            memory = f"{statements[buffer.alias[0]]} ? {buffer.alias[1].name} : {memory}"
        lines.append(f"const i64 {buffer.name} = {0 if buffer in kernel.private else memory};")
    for buffer in kernel.inputs + kernel.outputs + kernel.scratch:
        statements.bind(make("address", I64, (), buffer), buffer.name)

    for number, nest in enumerate(kernel.nests):
        entry = layout.first_entry(kernel, number) if device is Device.CUDA else first
        lines += _describe(kernel, nest, number, entry, device) + _run(nest, number, statements)
        first += 2 * len(nest.passes)
    return [*lines, "return call->failed;"]


def _inputs(kernel: Kernel, statements: Statements) -> list[str]:
    lines = []
    for number, buffer in enumerate(kernel.inputs):
        reader = first_reader(kernel.body, number)
        lines.append(f"if (!of_has_rank(call, {number}, {len(buffer.shape)}, {reader})) return 1;")
        lines.append(f"const i64 {buffer.name} = (intptr_t)call->inputs[{number}].data;")
        for position, size in enumerate(buffer.shape):
            lines += statements.declare(size, f"call->inputs[{number}].shape[{position}]")
        if kernel.body.inputs[number].fixed is not None:
            # The check of its shape comes later.
            elements = count(buffer.shape)
            lines += statements.compute([elements])
            for k, item in enumerate(variables(kernel.body, number)):
                read = f"((const {SHORT_NAMES[item.dtype]} *){buffer.name})[{k}]"
                lines += statements.declare(item, f"{statements[elements]} > {k} ? {read} : 0")
    return lines


def _describe(kernel: Kernel, nest: Nest, number: int, first: int, device: Device) -> list[str]:
    """The static part of a nest: kernel.h's of_nest."""
    name = f"nest{number}"
    on_cuda = device is Device.CUDA
    passes = [
        {
            "stores": _bits(stage in each.stages for stage in nest.stages),
            "once": int(each.once),
            "work": nest.work(each),
        }
        for each in nest.passes
    ]
    errors = ", ".join(f"{{{trap.attr[0]}, {quoted(trap.attr[1])}}}" for trap in nest.traps)
    facts = {
        "first": first,
        "rank": nest.rank,
        "loads": len(nest.loads),
        "stores": len(nest.stages),
        "passes": len(nest.passes),
        "reduces_rows": int(nest.reduces_rows),
        "lanes": layout.lanes(nest) if on_cuda else 0,
        "depth": layout.depth(nest) if on_cuda else 0,
        "roles": f"{name}_roles",
        "pass": f"{name}_passes",
        "errors": f"{name}_errors" if errors else 0,
    }
    return [
        f"static const of_role {name}_roles[] = {{",
        *indented(f"{_fields(role)}," for role in _roles(kernel, nest, device)),
        "};",
        f"static const of_pass {name}_passes[] = {{{', '.join(map(_fields, passes))}}};",
        *([f"static const of_error {name}_errors[] = {{{errors}}};"] if errors else []),
        f"static const of_nest {name} = {_fields(facts)};",
    ]


def _roles(kernel: Kernel, nest: Nest, device: Device) -> list[dict[str, object]]:
    """kernel.h's of_role, for each operand."""
    on_cuda = device is Device.CUDA
    seated = seats(nest)

    def common(operand: Value) -> dict[str, object]:
        return {
            "width": width(operand.dtype),
            "ahead": 0 if on_cuda else _bits(operand in nest.prefetched(each) for each in nest.passes),
            "is_private": int(operand.attr in kernel.private),
            "dense": int(on_cuda and nest.is_dense(operand)),
            **seated[operand]._asdict(),
            "leader": nest.operands.index(seated[operand].leader) - nest.operands.index(operand),
        }

    roles = [
        {
            **common(x),
            "is_index": int(x.attr is None),
            "is_scalar": int(x in nest.steady([])),
            "across": int(on_cuda and x in layout.across(nest)),
            "uniform": _bits(
                [x in layout.uniform(nest)] if on_cuda else (x in nest.uniform(each) for each in nest.passes)
            ),
            "feeds": _bits(x in stage.loads for stage in nest.stages),
            "source": len(nest.loads) + nest.stages.index(nest.links[x]) if x in nest.links else -1,
        }
        for x in nest.loads
    ]
    roles += [
        {
            **common(stage.target),
            "fold": stage.fold.value if stage.fold else 0,
            "is_real": int(stage.value.dtype.is_floating_point()),
            "feeds": hex(1 << k),
            "source": nest.loads.index(stage.value) if stage.value.op == "load" else -1,
            "traps": _bits(trap in stage.values for trap in nest.traps),
        }
        for k, stage in enumerate(nest.stages)
    ]
    return roles


def _bits(wanted: Iterable[bool]) -> str:
    return hex(sum(1 << k for k, is_wanted in enumerate(wanted) if is_wanted))


def _fields(facts: dict[str, object]) -> str:
    return f"{{{', '.join(f'.{key} = {fact}' for key, fact in facts.items() if fact not in (0, '0x0'))}}}"


def _run(nest: Nest, number: int, statements: Statements) -> list[str]:
    shapes = [None] * len(nest.loads) + [stage.shape for stage in nest.stages]
    lines = statements.compute(arg for operand in nest.operands for arg in operand.args)
    lines += statements.compute(size for stage in nest.stages for size in stage.shape)
    operands = []
    for operand, shape in zip(nest.operands, shapes, strict=True):
        start = statements[operand.args[0]]
        if operand.attr:
            moved = f"of_add({operand.attr.name}, of_mul({start}, {width(operand.dtype)}))"
            start = operand.attr.name if operand.args[0] is ZERO else moved
        arrays = [strides_of(operand, nest.rank), *([] if shape is None else [shape])]
        operands.append(f"{{{start}, {', '.join(_array(statements, array) for array in arrays)}}},")
    return [*lines, f"of_run(call, &nest{number}, (of_operand[]){{", *indented(operands), "});"]


def _array(statements: Statements, values: Iterable[Value]) -> str:
    return f"(const i64[]){{{', '.join(statements[value] for value in values) or 0}}}"
