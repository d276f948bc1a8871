"""Kernels to a custom-op library."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from onnxfuse.customops import nvrtc
from onnxfuse.customops.host_source import host_source
from onnxfuse.customops.toolchain import RUNTIME, Toolchain
from onnxfuse.devices import Device
from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import Body
from onnxfuse.kernels.cpu.source import Loops, cpu_loops, unit_source
from onnxfuse.kernels.cuda.source import cuda_source
from onnxfuse.kernels.schedule import Kernel, schedule
from onnxfuse.kernels.statements import c_string

# The host code loops over a few axes or operands. Unrolled or in vectors, such a loop only starts slower.
_SHORT_LOOPS = ("-fno-tree-vectorize", "-fno-tree-slp-vectorize", "-fno-unroll-loops")
# The vector code says which of its loops to unroll. Unrolling the others only makes it slow to compile.
_AS_WRITTEN = ("-fno-unroll-loops",)
# Kernels that are compiled together share their equal blocks, and the compiler's start. With more of them to
# a unit, a model's few units would leave cores idle.
_UNIT = 12

# Makes one object file.
type Job = Callable[[], bytes]
# Told how many of how many pieces of work are done.
type Progress = Callable[[int, int], None]


def build(
    kernels: Sequence[Kernel],
    domain: str,
    toolchain: Toolchain,
    cuda: Sequence[nvrtc.Target] = (),
    progress: Progress | None = None,
) -> bytes:
    work = [*runtime_jobs(kernels, domain, toolchain, bool(cuda)), *cpu_jobs(kernels, toolchain)]
    work += cuda_jobs(kernels, toolchain, cuda)
    return toolchain.link(run_jobs(work, progress))


def failures(
    kernels: Sequence[Kernel], toolchain: Toolchain, cuda: Sequence[nvrtc.Target], progress: Progress
) -> dict[Body, str]:
    """The kernels that do not compile, with the compiler's words. If all do, they are then in the cache."""
    found = {}

    def attempt(kernel: Kernel, job: Job) -> bytes:
        try:
            return job()
        except OnnxfuseError as error:
            found[kernel.body] = str(error)
            return b""

    apart = [(kernel, job) for kernel in kernels for job in cuda_jobs([kernel], toolchain, cuda)]
    try:
        run_jobs(cpu_jobs(kernels, toolchain), progress)
    except OnnxfuseError:
        # Only alone can the kernel that broke a unit be told from the rest.
        apart += [(kernel, job) for kernel in kernels for job in cpu_jobs([kernel], toolchain)]
    run_jobs([partial(attempt, kernel, job) for kernel, job in apart], progress)
    return found


def run_jobs(jobs: Sequence[Job], progress: Progress | None = None) -> list[bytes]:
    objects = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for result in pool.map(lambda job: job(), jobs):
            objects.append(result)
            if progress:
                progress(len(objects), len(jobs))
    return objects


def runtime_jobs(kernels: Sequence[Kernel], domain: str, toolchain: Toolchain, with_cuda: bool) -> list[Job]:
    generated = host_source(kernels, domain, list(toolchain.isas), with_cuda)
    files = {path.name: path.read_text(encoding="utf-8") for path in sorted(RUNTIME.glob("*.c"))}
    vectorised = files.pop("rectangles.c")
    jobs: list[Job] = [
        partial(toolchain.compile, source, _SHORT_LOOPS) for source in [generated, *files.values()]
    ]
    return jobs + [
        partial(toolchain.compile, vectorised, flags + _AS_WRITTEN) for flags in toolchain.isas.values()
    ]


def cpu_jobs(kernels: Sequence[Kernel], toolchain: Toolchain) -> list[Job]:
    sources = map(unit_source, _units(set(map(cpu_loops, kernels))))
    all_flags = [flags + _AS_WRITTEN for flags in toolchain.isas.values()]
    return [partial(toolchain.compile, source, flags) for source in sources for flags in all_flags]


def _units(all_loops: Iterable[Loops]) -> Iterator[Sequence[Loops]]:
    """Sorted, loops that begin alike are together, and the same kernels always make the same units."""
    ordered = sorted(all_loops, key=lambda loops: (loops.head, loops.blocks))
    for _, same_head in itertools.groupby(ordered, lambda loops: loops.head):
        yield from itertools.batched(same_head, _UNIT)


def cuda_jobs(kernels: Sequence[Kernel], toolchain: Toolchain, targets: Sequence[nvrtc.Target]) -> list[Job]:
    def embed(name: str, source: str) -> bytes:
        lines = ['#include "kernel.h"']
        for target in targets:
            lines.append(
                f"static _Alignas(16) const char {target}[] = {c_string(nvrtc.image(source, target))};"
            )
        listed = "".join(f"{{{target.architecture}, {target.is_ptx:d}, {target}}}, " for target in targets)
        return toolchain.compile(
            "\n".join([*lines, f"const of_image {name}_images[] = {{{listed}{{0}}}};", ""])
        )

    bodies = [kernel.body for kernel in kernels] if targets else []
    return [partial(embed, body.name, cuda_source(schedule(body, Device.CUDA))) for body in bodies]
