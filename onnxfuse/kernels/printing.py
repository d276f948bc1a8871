"""A scheduled kernel as text for people: each nest, with each value in its place."""

from __future__ import annotations

from onnxfuse.kernels.dtypes import SHORT_NAMES
from onnxfuse.kernels.ir import Value
from onnxfuse.kernels.nests import Nest, Pass
from onnxfuse.kernels.schedule import Kernel
from onnxfuse.kernels.statements import indented


def show(kernel: Kernel) -> str:
    """Sizes and index maps are shown with the figures of the example that the kernel is planned for."""
    lines = [f"{kernel.body.name}:"]
    for nest in kernel.plans[-1].nests:
        if 0 in nest.sizes:
            lines += indented([f"only for other sizes: {', '.join(s.target.attr.name for s in nest.stages)}"])
            continue
        passes = [line for each in nest.passes for line in _pass(nest, each)]
        outer = [k for k in nest.long_axes if k not in nest.reduced] if nest.reduced else nest.long_axes[:-1]
        lines += indented([_loop(nest, outer), *indented(passes)])
    return "\n".join(lines)


def _loop(nest: Nest, axes: list[int]) -> str:
    return f"for {', '.join(f'i{k} < {nest.sizes[k]}' for k in axes)}:" if axes else "once:"


def _pass(nest: Nest, each: Pass) -> list[str]:
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        return str(value.number) if value.op == "const" else names[value]

    def place(access: Value) -> str:
        strides = nest.strides[access]
        terms = [f"i{k}" if strides[k] == 1 else f"{strides[k]} i{k}" for k in nest.long_axes if strides[k]]
        offset = nest.offsets[access]
        position = " + ".join([*terms, *[str(offset)] * bool(offset or not terms)])
        return f"{access.attr.name}[{position}]" if access.attr else position

    def define(value: Value) -> str:
        names[value] = f"%{len(names)}"
        op = value.attr.stem if value.op == "call" else value.attr if value.op == "libm" else value.op
        expression = place(value) if value.op == "load" else f"{op}({', '.join(map(name, value.args))})"
        return f"{names[value]}: {SHORT_NAMES[value.dtype]} = {expression}"

    inner = [] if each.once else sorted(nest.reduced) or nest.long_axes[-1:]
    before, inside = (
        [define(v) for v in values if v.op != "const"] for values in each.places(nest.steady(inner))
    )
    for stage in each.stages:
        operator = f"{stage.fold.name.lower()}=" if stage.fold else "="
        inside.append(f"{place(stage.target)} {operator} {name(stage.value)}")
    return [*before, _loop(nest, inner), *indented(inside)] if inner else before + inside
