"""The stages in order, from a model to the files that a user ships."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from onnxfuse import report
from onnxfuse.checking.check import WrongResult, check
from onnxfuse.customops import toolchain
from onnxfuse.customops.build import build
from onnxfuse.customops.library import KernelError, Library
from onnxfuse.errors import OnnxfuseError
from onnxfuse.files import library_path, staged
from onnxfuse.format import groups
from onnxfuse.kernels import backend
from onnxfuse.kernels.schedule import Kernel, schedule
from onnxfuse.modelfile.read import Source, parse
from onnxfuse.modelfile.write import digest, needs_weights_file, skeleton_of, write
from onnxfuse.rewriters.fuse import Choices, fuse

# Told the stage, and how many of how many of its pieces are done.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Result:
    """The fused model, its library, and what `onnxfuse optimize --json` prints."""

    model: Path
    library: Path
    report: dict[str, Any]


def run(source: Source, output: Path, choices: Choices, checked: bool, progress: Progress) -> Result:
    host = toolchain.host()
    weights = [output.with_name(f"{output.name}.data")] if needs_weights_file(source) else []
    library = library_path(output, host.suffix)
    # The model goes into place last: whoever finds it finds the rest.
    files = [*weights, library, output]
    _check_destinations(files, source.files)

    progress("Fusing", 0, 1)
    before = skeleton_of(source)
    refusals = {}
    if not groups.calls(before):
        domain = f"{groups.DOMAIN_PREFIX}m{digest(source, repr(choices))}"
        refusals = fuse(source.model, domain, backend, choices)
    after = skeleton_of(source)

    domain, bodies = groups.stored(after)
    kernels = [schedule(body) for body in bodies]
    content = build(kernels, domain, host, partial(progress, "Compiling"))
    verdicts = _check(kernels, Library(content, host.suffix), after, progress) if checked else {}

    progress("Writing", 0, 1)
    with staged(files) as drafts:
        write(source, drafts[-1], (drafts[0], weights[0].name) if weights else None)
        drafts[-2].write_bytes(content)
    left = {node: reason for node, reason in refusals.items() if backend.knows(node.domain, node.op_type)}
    return Result(output, library, report.summarise(before, after, bodies, left, verdicts, files[::-1]))


def rebuild(fused: Path, output: Path | None) -> Path:
    host = toolchain.host()
    output = output or library_path(fused, host.suffix)
    model = parse(fused)
    _check_destinations([output], [fused, fused.with_name(f"{fused.name}.data")])
    domain, bodies = groups.stored(model)
    kernels = [schedule(body) for body in bodies]
    content = build(kernels, domain, host)
    _check(kernels, Library(content, host.suffix), model, lambda stage, done, total: None)
    with staged([output]) as (draft,):
        draft.write_bytes(content)
    return output


def _check_destinations(files: Sequence[Path], originals: Sequence[Path]) -> None:
    if not files[-1].parent.is_dir():
        raise OnnxfuseError(f"the output's folder {str(files[-1].parent)!r} does not exist")
    for path in filter(Path.exists, files):
        if not path.is_file():
            raise OnnxfuseError(f"{str(path)!r} is in the way, and is not a file; choose another output")
        if any(original.exists() and path.samefile(original) for original in originals):
            raise OnnxfuseError(f"writing {str(path)!r} would overwrite the original; choose another output")


def _check(
    kernels: Sequence[Kernel], library: Library, model: onnx.ModelProto, progress: Progress
) -> dict[str, bool]:
    """For each kernel, whether any of its results could be compared."""
    verdicts = {}
    for done, kernel in enumerate(kernels):
        progress("Checking", done, len(kernels))
        # With so small a grain, the samples are split into tasks as large inputs would be.
        runners = [partial(library.run, kernel, isa=isa, grain=10_000) for isa in range(library.best_isa + 1)]
        try:
            verdicts[kernel.body.name] = check(kernel, runners) > 0
        except (WrongResult, KernelError) as error:
            names = groups.node_names(next(n for n in groups.calls(model) if n.op_type == kernel.body.name))
            raise OnnxfuseError(
                f"the kernel for the nodes {names[0]!r} to {names[-1]!r} failed its check: {error}; "
                "please report this, and use --skip to leave them out"
            ) from None
    return verdicts
