"""A scheduled kernel as text for people: each nest, with each value in its place."""

from __future__ import annotations

from onnxfuse.kernels.dtypes import SHORT_NAMES
from onnxfuse.kernels.ir import Buffer, Value
from onnxfuse.kernels.lower import sources
from onnxfuse.kernels.schedule import Kernel, Nest
from onnxfuse.kernels.statements import indented


def show(kernel: Kernel) -> str:
    lines = [f"{kernel.body.name}:"]
    for nest in kernel.nests:
        lines += indented(_nest(nest))
    return "\n".join(lines)


def _nest(nest: Nest) -> list[str]:
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        return str(value.number) if value.op == "const" else names[value]

    def define(value: Value) -> str:
        names[value] = f"%{len(names)}"
        if value.op == "load":
            expression = f"{value.attr.name}[{', '.join(f'i{-index.attr}' for index in value.args)}]"
        else:
            op = value.attr.stem if value.op == "call" else value.attr if value.op == "libm" else value.op
            expression = f"{op}({', '.join(map(name, value.args))})"
        return f"{names[value]}: {SHORT_NAMES[value.dtype]} = {expression}"

    before, inside = ([define(v) for v in place if v.op != "const"] for place in nest.places(nest.uniform))
    inside += [f"{store.buffer.name} = {name(store.value)}" for store in nest.stores]
    head = f"for each row of {_shape(nest.stores[0].buffer)}:"
    return [head, *indented([*before, "for each element:", *indented(inside)])]


def _shape(buffer: Buffer) -> str:
    sizes = (sorted("x{}.{}".format(*source.attr) for source in sources(size)) for size in buffer.shape)
    return f"[{', '.join('|'.join(names) or '1' for names in sizes)}]"
