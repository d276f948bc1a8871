"""The stages in order, from a model to the files that a user ships."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from onnxfuse import report
from onnxfuse.checking import whole
from onnxfuse.checking.check import Runner, WrongResult, check, runners
from onnxfuse.customops import gpu, toolchain
from onnxfuse.customops.build import build, failures, run_jobs, runtime_jobs
from onnxfuse.customops.cache import loadable
from onnxfuse.customops.library import KernelError, Library
from onnxfuse.customops.nvrtc import Target
from onnxfuse.customops.toolchain import Toolchain
from onnxfuse.errors import OnnxfuseError
from onnxfuse.files import library_path, staged, staged_together
from onnxfuse.format import groups
from onnxfuse.format.body import Array, Body
from onnxfuse.kernels import backend
from onnxfuse.kernels.schedule import Kernel, schedule
from onnxfuse.modelfile.read import Source, parse
from onnxfuse.modelfile.write import digest, needs_weights_file, skeleton_of, weight_bytes, write
from onnxfuse.rewriters.fuse import Choices, fuse

# Told the stage, and how many of how many of its pieces are done.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Result:
    """The fused model, its library, and what `onnxfuse optimize --json` prints."""

    model: Path
    library: Path
    report: dict[str, Any]


def run(
    source: Source,
    output: Path,
    choices: Choices,
    cuda: Sequence[Target],
    inputs: Mapping[str, Array] | None,
    progress: Progress,
) -> Result:
    """`inputs` holds any data that the user has for the check. If it is None, nothing is checked."""
    host = toolchain.host()
    weights = [output.with_name(f"{output.name}.data")] if needs_weights_file(source) else []
    library = library_path(output, host.suffix)
    files = [*weights, library, output]
    _check_destinations(files, source.files)

    def save(folder: Path) -> Path:
        write(source, folder / output.name, (folder / weights[0].name, weights[0].name) if weights else None)
        return folder / output.name

    def vet(bodies: Sequence[Body]) -> dict[Body, str]:
        runtime.result()
        return failures(list(map(schedule, bodies)), host, cuda, partial(progress, "Compiling"))

    with staged_together(files) as folder, ThreadPoolExecutor(1) as beside:
        # The compiler has cores to itself while Python rewrites the model, and later while it writes it.
        runtime = beside.submit(run_jobs, runtime_jobs([], "", host, False))
        obstacle = None if inputs is None else whole.obstacle(weight_bytes(source))
        compares = inputs is not None and not obstacle
        original = source.path or (save(Path(tempfile.mkdtemp(dir=folder))) if compares else None)

        progress("Fusing", 0, 1)
        before, refusals = skeleton_of(source), {}
        if not groups.calls(before):
            domain = f"{groups.DOMAIN_PREFIX}m{digest(source, repr(choices))}"
            refusals = fuse(source.model, domain, backend, choices, vet)
        after = skeleton_of(source)
        building = beside.submit(_library, after, host, cuda)

        progress("Writing", 0, 1)
        draft = save(folder)
        kernels, built = building.result()
        (folder / library.name).write_bytes(built)
        outcome = whole.Outcome("skipped" if inputs is None else "not compared", obstacle or "")
        with ExitStack() as stack:
            if original and compares:
                job = whole.Job(
                    original, draft, loadable(built, host.suffix), after, inputs or {}, choices.samples
                )
                comparison = stack.enter_context(whole.started(job))
            verdicts = _verdicts(kernels if inputs is not None else [], built, after, cuda, progress)
            if original and compares:
                progress("Comparing", 0, 1)
                outcome = comparison()

    left = {node: reason for node, reason in refusals.items() if backend.knows(node.domain, node.op_type)}
    by_body = {kernel.body: verdicts.get(kernel.body) for kernel in kernels}
    summary = report.summarise(before, after, left, by_body, files[::-1], choices.device)
    summary["model_check"] = outcome._asdict()
    if cuda:
        summary["cuda"] = {
            "targets": list(map(str, cuda)),
            "checked": inputs is not None and gpu.can_run(cuda),
        }
    return Result(output, library, summary)


def rebuild(fused: Path, output: Path | None, cuda: Sequence[Target], progress: Progress) -> Path:
    host = toolchain.host()
    output = output or library_path(fused, host.suffix)
    model = parse(fused)
    _check_destinations([output], [fused, fused.with_name(f"{fused.name}.data")])
    kernels, built = _library(model, host, cuda, partial(progress, "Compiling"))
    _verdicts(kernels, built, model, cuda, progress)
    with staged(output) as draft:
        draft.write_bytes(built)
    return output


def _library(
    model: onnx.ModelProto,
    host: Toolchain,
    cuda: Sequence[Target],
    progress: Callable[[int, int], None] | None = None,
) -> tuple[list[Kernel], bytes]:
    domain, bodies = groups.stored(model)
    kernels = list(map(schedule, bodies))
    return kernels, build(kernels, domain, host, cuda, progress)


def _verdicts(
    kernels: Sequence[Kernel],
    built: bytes,
    model: onnx.ModelProto,
    cuda: Sequence[Target],
    progress: Progress,
) -> dict[Body, bool]:
    """For each kernel, whether the check could compare any of its results."""
    verdicts = {}
    library = Library(built, toolchain.host().suffix) if kernels else None
    for done, kernel in enumerate(kernels):
        progress("Checking", done, len(kernels))
        verdicts[kernel.body] = library is not None and _check(
            kernel, runners(library, kernel, gpu.can_run(cuda)), model
        )
    return verdicts


def _check_destinations(files: Sequence[Path], originals: Sequence[Path]) -> None:
    if not files[-1].parent.is_dir():
        raise OnnxfuseError(f"the output's folder {str(files[-1].parent)!r} does not exist")
    for path in filter(Path.exists, files):
        if not path.is_file():
            raise OnnxfuseError(f"{str(path)!r} is in the way, and is not a file; choose another output")
        if any(original.exists() and path.samefile(original) for original in originals):
            raise OnnxfuseError(f"writing {str(path)!r} would overwrite the original; choose another output")


def _check(kernel: Kernel, ways: Sequence[Runner], model: onnx.ModelProto) -> bool:
    try:
        return check(kernel, ways) > 0
    except (WrongResult, KernelError) as error:
        names = groups.node_names(next(n for n in groups.calls(model) if n.op_type == kernel.body.name))
        raise OnnxfuseError(
            f"the kernel for the nodes {names[0]!r} to {names[-1]!r} failed its check: {error}; "
            "please report this, and use --skip to leave them out"
        ) from None
