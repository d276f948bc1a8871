"""The stages in order, from a model to the files that a user ships."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from onnxfuse import report
from onnxfuse.checking.check import Runner, WrongResult, check, runners
from onnxfuse.customops import gpu, toolchain
from onnxfuse.customops.build import build
from onnxfuse.customops.library import KernelError, Library
from onnxfuse.customops.nvrtc import Target
from onnxfuse.customops.toolchain import Toolchain
from onnxfuse.errors import OnnxfuseError
from onnxfuse.files import library_path, staged
from onnxfuse.format import groups
from onnxfuse.format.body import Body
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


def run(
    source: Source, output: Path, choices: Choices, cuda: Sequence[Target], checked: bool, progress: Progress
) -> Result:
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

    content, verdicts = _library(after, host, cuda, checked, progress)

    progress("Writing", 0, 1)
    with staged(files) as drafts:
        write(source, drafts[-1], (drafts[0], weights[0].name) if weights else None)
        drafts[-2].write_bytes(content)
    left = {node: reason for node, reason in refusals.items() if backend.knows(node.domain, node.op_type)}
    summary = report.summarise(before, after, left, verdicts, files[::-1], choices.device)
    if cuda:
        summary["cuda"] = {"targets": list(map(str, cuda)), "checked": checked and gpu.can_run(cuda)}
    return Result(output, library, summary)


def rebuild(fused: Path, output: Path | None, cuda: Sequence[Target], progress: Progress) -> Path:
    host = toolchain.host()
    output = output or library_path(fused, host.suffix)
    model = parse(fused)
    _check_destinations([output], [fused, fused.with_name(f"{fused.name}.data")])
    content, _ = _library(model, host, cuda, True, progress)
    with staged([output]) as (draft,):
        draft.write_bytes(content)
    return output


def _library(
    model: onnx.ModelProto, host: Toolchain, cuda: Sequence[Target], checked: bool, progress: Progress
) -> tuple[bytes, dict[Body, bool | None]]:
    """A fused model's library, and for each kernel whether the check could compare any of its results."""
    domain, bodies = groups.stored(model)
    kernels = [schedule(body) for body in bodies]
    content = build(kernels, domain, host, cuda, partial(progress, "Compiling"))
    verdicts: dict[Body, bool | None] = dict.fromkeys(bodies)
    if checked:
        library = Library(content, host.suffix)
        for done, kernel in enumerate(kernels):
            progress("Checking", done, len(kernels))
            verdicts[kernel.body] = _check(kernel, runners(library, kernel, gpu.can_run(cuda)), model)
    return content, verdicts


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
