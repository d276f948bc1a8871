"""Kernels to a custom-op library."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from onnxfuse.customops.toolchain import RUNTIME, Toolchain
from onnxfuse.kernels.cpu.source import cpu_source
from onnxfuse.kernels.prologue import prologue
from onnxfuse.kernels.schedule import Kernel
from onnxfuse.kernels.statements import indented, quoted

# Told how many of how many pieces of work are done.
Progress = Callable[[int, int], None]


def build(
    kernels: Sequence[Kernel], domain: str, toolchain: Toolchain, progress: Progress | None = None
) -> bytes:
    return toolchain.link(objects(kernels, domain, toolchain, progress))


def objects(
    kernels: Sequence[Kernel], domain: str, toolchain: Toolchain, progress: Progress | None = None
) -> list[bytes]:
    """All that a library is linked from. Each kernel is compiled apart, so that models share the cache."""
    jobs: list[tuple[str, Sequence[str]]] = [(_host_source(kernels, domain, list(toolchain.isas)), ())]
    jobs += [(path.read_text(encoding="utf-8"), ()) for path in sorted(RUNTIME.glob("*.c"))]
    jobs += [(source, flags) for source in map(cpu_source, kernels) for flags in toolchain.isas.values()]
    compiled = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for result in pool.map(lambda job: toolchain.compile(*job), jobs):
            compiled.append(result)
            if progress:
                progress(len(compiled), len(jobs))
    return compiled


def _host_source(kernels: Sequence[Kernel], domain: str, isas: Sequence[str]) -> str:
    lines, table = ['#include "scalar.h"', ""], []
    for kernel in kernels:
        name = kernel.body.name
        types = ", ".join(str(buffer.dtype.value) for buffer in kernel.inputs + kernel.outputs)
        blocks = [f"{name}_{isa}" for isa in isas]
        lines += prologue(kernel)
        lines += [f"extern const of_block {', '.join(f'{block}[]' for block in blocks)};"]
        lines += [f"static const uint8_t {name}_types[] = {{{types}}};", ""]
        counts = f"{len(kernel.inputs)}, {len(kernel.outputs)}"
        table.append(f"{{{quoted(name)}, {counts}, {name}_types, {name}_prologue, {{{', '.join(blocks)}}}}},")
    lines += [f"const char of_domain[] = {quoted(domain)};"]
    lines += ["const of_kernel of_kernels[] = {", *indented([*table, "{0},"]), "};"]
    return "\n".join(lines) + "\n"
