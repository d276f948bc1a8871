"""The C that describes a library's kernels to the runtime: their prologues, and kernel.h's `of_kernels`."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfuse.devices import Device
from onnxfuse.kernels.cpu.source import cpu_loops
from onnxfuse.kernels.cuda.source import entries
from onnxfuse.kernels.prologue import prologue
from onnxfuse.kernels.reuse import in_place
from onnxfuse.kernels.schedule import Kernel, schedule
from onnxfuse.kernels.statements import function, indented, quoted


def host_source(kernels: Sequence[Kernel], domain: str, isas: Sequence[str], with_cuda: bool) -> str:
    lines, table = ['#include "prologue.h"', ""], []
    for kernel in kernels:
        name = kernel.body.name
        types = ", ".join(str(buffer.dtype.value) for buffer in kernel.inputs + kernel.outputs)
        blocks = [f"{cpu_loops(kernel).name}_{isa}" for isa in isas]
        lines += prologue(kernel, f"{name}_on_cpu", Device.CPU)
        lines += [f"extern const of_block {', '.join(f'{block}[]' for block in blocks)};"]
        lines += [f"static const uint8_t {name}_types[] = {{{types}}};", ""]
        schedules = [kernel, *([schedule(kernel.body, Device.CUDA)] if with_cuda else [])]
        lines += _cuda_host(schedules[-1]) if with_cuda else []
        lines += _in_place(name, in_place([plan for each in schedules for plan in each.plans]))
        on_host = sum(1 << k for k, kind in enumerate(kernel.body.inputs) if kind.fixed is not None)
        fields = [quoted(name), len(kernel.inputs), len(kernel.outputs), f"{name}_types", hex(on_host)]
        fields += [
            f"{name}_in_place",
            f"{name}_on_cpu",
            f"{{{', '.join(blocks)}}}",
            f"&{name}_cuda" if with_cuda else 0,
        ]
        table.append(f"{{{', '.join(map(str, fields))}}},")
    lines += [f"const char of_domain[] = {quoted(domain)};"]
    lines += ["const of_kernel of_kernels[] = {", *indented([*table, "{0},"]), "};"]
    return "\n".join(lines) + "\n"


def _in_place(name: str, pairs: Sequence[tuple[int, int]]) -> list[str]:
    """onnxruntime does not tell this function which op it is asking about, so each kernel has its own."""
    xs, ys = (", ".join(str(pair[side]) for pair in pairs) or 0 for side in (0, 1))
    lines = [
        f"static int xs[] = {{{xs}}}, ys[] = {{{ys}}};",
        "*inputs = xs, *outputs = ys;",
        f"return {len(pairs)};",
    ]
    return function(f"static size_t {name}_in_place(int **inputs, int **outputs)", lines)


def _cuda_host(kernel: Kernel) -> list[str]:
    name, names = kernel.body.name, entries(kernel)
    return [
        *prologue(kernel, f"{name}_on_cuda", Device.CUDA),
        f"extern const of_image {name}_images[];",
        f"static const char *const {name}_entries[] = {{{', '.join(map(quoted, names))}}};",
        f"static of_cuda {name}_cuda = {{{name}_on_cuda, {name}_images, {len(names)}, {name}_entries, 0}};",
        "",
    ]
