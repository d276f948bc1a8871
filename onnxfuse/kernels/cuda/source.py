"""A kernel's nests as CUDA C++: a function for one element, which device.cuh's loops call."""

from __future__ import annotations

from onnxfuse.kernels.dtypes import SHORT_NAMES
from onnxfuse.kernels.schedule import Kernel, Nest
from onnxfuse.kernels.statements import Statements, formula, function, routines

# In the order that cuda.c counts them.
VARIANTS = ("packs", "elements", "elements64")


def entries(kernel: Kernel) -> list[str]:
    """The names of the source's global functions."""
    return [f"{kernel.body.name}_{k}_{variant}" for k in range(len(kernel.nests)) for variant in VARIANTS]


def cuda_source(kernel: Kernel) -> str:
    lines = [*formula(kernel.body), "", '#include "device.cuh"', "", f"namespace {kernel.body.name} {{", ""]
    lines += routines([value for nest in kernel.nests for value in nest.values])
    for number, nest in enumerate(kernel.nests):
        lines += _element(f"nest{number}", nest)
        lines += [_entries(f"{kernel.body.name}_{number}", f"nest{number}", nest), ""]
    return "\n".join([*lines, "}"]) + "\n"


def _element(name: str, nest: Nest) -> list[str]:
    statements, parameters = Statements(), []
    for number, value in enumerate(nest.loads):
        statements.bind(value, f"{value.attr.name}_{number}")
        parameters.append(f"{SHORT_NAMES[value.dtype]} {statements[value]}")
    parameters += [f"{SHORT_NAMES[store.value.dtype]} &{store.buffer.name}" for store in nest.stores]
    lines = statements.compute(store.value for store in nest.stores)
    lines += [f"{store.buffer.name} = {statements[store.value]};" for store in nest.stores]
    return function(f"OF_INLINE void {name}({', '.join(parameters)})", lines)


def _entries(stem: str, element: str, nest: Nest) -> str:
    kinds = [
        "dense" if x in nest.dense else "uniform" if x in nest.uniform else "strided" for x in nest.loads
    ]
    typed = zip(
        [*kinds, *["stored"] * len(nest.stores)], [*nest.loads, *(s.value for s in nest.stores)], strict=True
    )
    operands = [f"of_{kind}<{SHORT_NAMES[value.dtype]}, {k}>" for k, (kind, value) in enumerate(typed)]
    return f"OF_MAP({stem}, {element}, {len(operands)}, {max(nest.rank, 1)}, {nest.depth}, {', '.join(operands)})"
