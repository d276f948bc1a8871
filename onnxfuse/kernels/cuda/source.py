"""A kernel's nests as CUDA C++: functions for one element or one row, which the headers' loops call."""

from __future__ import annotations

from onnxfuse.kernels.cuda import layout
from onnxfuse.kernels.dtypes import SHORT_NAMES
from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.nests import Nest, Pass
from onnxfuse.kernels.schedule import Kernel
from onnxfuse.kernels.statements import Statements, formula, function, indented, routines


def entries(kernel: Kernel) -> list[str]:
    """The names of the source's global functions."""
    numbered = enumerate(kernel.nests)
    return [f"{kernel.body.name}_{k}_{variant}" for k, nest in numbered for variant in layout.variants(nest)]


def cuda_source(kernel: Kernel) -> str:
    lines = [*formula(kernel.body), "", '#include "maps.cuh"', '#include "teams.cuh"', ""]
    lines += [f"namespace {kernel.body.name} {{", ""]
    lines += routines([value for nest in kernel.nests for value in nest.values])
    for number, nest in enumerate(kernel.nests):
        name = f"nest{number}"
        head = f"{kernel.body.name}_{number}, {name}"
        lines.append(f"typedef of_plan<{len(nest.operands)}, {max(nest.rank, 2)}> {name}_plan;")
        lines += _row(name, head, nest) if layout.reduces(nest) else _element(name, head, nest)
        lines.append("")
    return "\n".join([*lines, "}"]) + "\n"


def _name(nest: Nest, number: int) -> str:
    buffer = nest.operands[number].attr
    return f"{buffer.name if buffer else 'index'}_{number}"


def _operand(nest: Nest, number: int) -> str:
    """device.cuh's description of an operand."""
    x = nest.operands[number]
    is_load = number < len(nest.loads)
    lies = "DENSE" if nest.is_dense(x) else "ACROSS" if x in layout.across(nest) else "STRIDED"
    lies = "UNIFORM" if is_load and x in layout.uniform(nest) else lies
    access = "STORE" if not is_load else "LOAD" if x.attr else "INDEX"
    return f"of_operand<{SHORT_NAMES[x.dtype]}, {number}, OF_{access}, OF_{lies}>"


def _element(name: str, head: str, nest: Nest) -> list[str]:
    statements = Statements(nest.traps)
    names = [_name(nest, number) for number in range(len(nest.operands))]
    for value, variable in zip(nest.loads, names, strict=False):
        statements.bind(value, variable)
    parameters = [
        f"{SHORT_NAMES[x.dtype]} {'&' * (k >= len(nest.loads))}{names[k]}"
        for k, x in enumerate(nest.operands)
    ]
    lines = statements.compute(stage.value for stage in nest.stages)
    lines += [
        f"{names[k]} = {statements[stage.value]};" for k, stage in enumerate(nest.stages, len(nest.loads))
    ]
    operands = ", ".join(_operand(nest, number) for number in range(len(names)))
    return [
        *function(f"OF_INLINE void {name}({', '.join(parameters)})", lines),
        f"OF_MAP({head}, {layout.lanes(nest)}, {layout.depth(nest)}, {operands})",
        *([f"OF_TILES({head}, {operands})"] if layout.across(nest) else []),
    ]


def _row(name: str, head: str, nest: Nest) -> list[str]:
    declared: set[Value] = set()
    lines = []
    for each in nest.passes:
        for number, x in enumerate(nest.loads):
            if x in each.loads and x not in declared and not each.once:
                declared.add(x)
                lines.append(f"of_row<{_operand(nest, number)}, Team> {_name(nest, number)}(team);")
        lines += _pass(nest, each)
    return [
        *function(f"template <class Team>\nOF_INLINE void {name}(const Team &team)", lines),
        f"OF_REDUCE({head}, {layout.lanes(nest)}, {layout.depth(nest)})",
    ]


def _pass(nest: Nest, each: Pass) -> list[str]:
    statements = Statements(nest.traps)
    numbers = {stage: k for k, stage in enumerate(nest.stages, len(nest.loads))}
    before, inside, after = [], [], []
    rows = [_name(nest, number) for number, x in enumerate(nest.loads) if x in each.loads]
    for number, x in enumerate(nest.loads):
        read = (
            f"team.template first<{_operand(nest, number)}>()" if each.once else f"{_name(nest, number)}[at]"
        )
        if x in nest.links:
            read = f"team.together ? {_name(nest, numbers[nest.links[x]])}.value : {read}"
        inside += statements.declare(x, read) if x in each.loads else []
    inside += statements.compute(stage.value for stage in each.stages)
    for stage in each.stages:
        variable, operand = _name(nest, numbers[stage]), _operand(nest, numbers[stage])
        if each.once:
            inside.append(f"team.template put_first<{operand}>({statements[stage.value]});")
            continue
        kind = f"of_total<{operand}, {stage.fold.value}, Team>" if stage.fold else f"of_row<{operand}, Team>"
        identity = f", {statements[stage.fold.identity(stage.value.dtype)]}" if stage.fold else ""
        before.append(f"{kind} {variable}(team{identity});")
        inside.append(f"{variable}.put(at, {statements[stage.value]});")
        if stage.fold:
            after.append(f"{variable}.finish();")
        else:
            rows.append(variable)
    stores = hex(sum(1 << nest.stages.index(stage) for stage in each.stages))
    if each.once:
        return [f"team.once({stores}, [&] {{", *indented(inside), "});"]
    opening = f"team.each({stores}, [&](const auto &at) {{"
    return [*before, opening, *indented(inside), f"{', '.join(['}', *rows])});", *after]
