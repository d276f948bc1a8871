"""The stages in order, from a model to the files that a user ships."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxfuse import report
from onnxfuse.benching.measure import measure, slower
from onnxfuse.benching.setting import Setting
from onnxfuse.checking import whole
from onnxfuse.checking.check import Runner, WrongResult, check, runners
from onnxfuse.customops import gpu, toolchain
from onnxfuse.customops.build import build, failures
from onnxfuse.customops.cache import cached, loadable
from onnxfuse.customops.library import KernelError, Library
from onnxfuse.customops.nvrtc import Target
from onnxfuse.customops.toolchain import Toolchain
from onnxfuse.errors import OnnxfuseError
from onnxfuse.files import check_destinations, library_path, staged, staged_together, weights_path
from onnxfuse.format import groups
from onnxfuse.format.body import Array, Body
from onnxfuse.kernels import backend
from onnxfuse.kernels.schedule import Kernel, schedule
from onnxfuse.modelfile.read import Source, parse
from onnxfuse.modelfile.write import digest, needs_weights_file, skeleton_of, weight_bytes, write
from onnxfuse.rewriters.choosing import Choices
from onnxfuse.rewriters.denormals import FLUSHED
from onnxfuse.rewriters.fuse import fuse

# Told the stage, and how many of how many of its pieces are done.
type Progress = Callable[[str, int, int], None]

UNDONE = "its group measured slower than its nodes, and was undone"


@dataclass(frozen=True)
class Result:
    """The fused model, its library, and what `onnxfuse optimize --json` prints."""

    model: Path
    library: Path
    report: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """`inputs` holds any data that the user has. `bench` says where to time the model, if that is wanted."""

    choices: Choices
    target: Toolchain
    cuda: Sequence[Target]
    inputs: Mapping[str, Array]
    check: bool
    bench: Setting | None = None


@dataclass(frozen=True)
class _Draft:
    """A fused model that is written, with its library, but is not yet in its place.

    `before` and `after` are the original and the fused model, without their weights.
    """

    path: Path
    before: onnx.ModelProto
    after: onnx.ModelProto
    left: Mapping[ir.Node, str]
    kernels: Sequence[Kernel]
    library: bytes

    def against(self, original: Path, plan: Plan) -> whole.Job:
        built = _runnable(self.library, self.after, plan.target, plan.cuda)
        library = loadable(built, toolchain.host().suffix)
        return whole.Job(original, self.path, library, self.after, plan.inputs, plan.choices.samples)


def run(source: Source, reread: Callable[[], Source], output: Path, plan: Plan, progress: Progress) -> Result:
    """Fusing rewrites the source in place, so it is read again if groups are to be undone."""
    has_weights = needs_weights_file(source)
    weights = [weights_path(output)] if has_weights else []
    library = library_path(output, plan.target.suffix)
    files = [*weights, library, output]
    check_destinations(files, source.files)

    with staged_together(files) as folder:
        obstacle, original = whole.obstacle(weight_bytes(source)), source.path
        if not original and (plan.bench or (plan.check and not obstacle)):
            original = write(source, Path(tempfile.mkdtemp(dir=folder), output.name), has_weights)
        draft = _draft(source, folder / output.name, has_weights, plan, (), progress)
        measured, undone = None, []
        if original and plan.bench:
            measured = measure(draft.against(original, plan), plan.bench, progress)
            if not groups.calls(draft.before) and (undone := slower(measured)):
                kernels = sorted({group["kernel"] for group in undone})
                draft = _draft(reread(), folder / output.name, has_weights, plan, kernels, progress)
                measured = measure(draft.against(original, plan), plan.bench, progress)
        (folder / library.name).write_bytes(draft.library)
        verdicts, outcome = _checked(draft, original, obstacle, plan, progress)

    by_body = {kernel.body: verdicts.get(kernel.body) for kernel in draft.kernels}
    summary = report.summarise(
        draft.before, draft.after, draft.left, by_body, files[::-1], plan.choices.device
    )
    summary["model_check"] = outcome._asdict()
    if plan.cuda:
        summary["cuda"] = {
            "targets": list(map(str, plan.cuda)),
            "checked": plan.check and gpu.can_run(plan.cuda),
        }
    if measured:
        summary |= {"bench": measured, "undone": undone}
    return Result(output, library, summary)


def trial(source: Source, plan: Plan, setting: Setting, progress: Progress) -> dict[str, Any]:
    """Fuses a model only to time it."""
    has_weights = needs_weights_file(source)
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
        original = source.path or write(source, Path(folder, "original.onnx"), has_weights)
        draft = _draft(source, Path(folder, "fused.onnx"), has_weights, plan, (), progress)
        return measure(draft.against(original, plan), setting, progress)


def rebuild(
    fused: Path, output: Path | None, target: Toolchain, cuda: Sequence[Target], progress: Progress
) -> Path:
    output = output or library_path(fused, target.suffix)
    model = parse(fused)
    check_destinations([output], [fused, weights_path(fused)])
    kernels, built = _library(model, target, cuda, partial(progress, "Compiling"))
    _verdicts(kernels, _runnable(built, model, target, cuda), model, cuda, progress)
    with staged(output) as draft:
        draft.write_bytes(built)
    return output


def _draft(
    source: Source, path: Path, has_weights: bool, plan: Plan, undone: Sequence[str], progress: Progress
) -> _Draft:
    """`undone` names the kernels to do without."""

    def vet(bodies: Sequence[Body]) -> dict[Body, str]:
        runtime.result()
        broken = failures(list(map(schedule, bodies)), plan.target, plan.cuda, partial(progress, "Compiling"))
        return broken | {body: UNDONE for body in bodies if body.name in undone}

    with ThreadPoolExecutor(1) as beside:
        # The compiler has cores to itself while Python rewrites the model, and later while it writes it.
        # An empty library leaves the runtime, and the linker's own files, in the cache.
        runtime = beside.submit(build, [], "", plan.target)
        progress("Fusing", 0, 1)
        before, refusals = skeleton_of(source), {}
        if not groups.calls(before):
            domain = f"{groups.DOMAIN_PREFIX}m{digest(source, repr(plan.choices) + ''.join(undone))}"
            refusals = fuse(source.model, source.weights.array, domain, backend, plan.choices, vet)
        after = skeleton_of(source)
        building = beside.submit(_library, after, plan.target, plan.cuda)
        progress("Writing", 0, 1)
        write(source, path, has_weights)
    left = {n: why for n, why in refusals.items() if backend.knows(n.domain, n.op_type) or why == FLUSHED}
    return _Draft(path, before, after, left, *building.result())


def _checked(
    draft: _Draft, original: Path | None, obstacle: str | None, plan: Plan, progress: Progress
) -> tuple[dict[Body, bool], whole.Outcome]:
    """Checks each kernel, while another process compares the whole model with its original."""
    if not plan.check:
        return {}, whole.Outcome("skipped")
    library = _runnable(draft.library, draft.after, plan.target, plan.cuda)
    check_kernels = partial(_verdicts, draft.kernels, library, draft.after, plan.cuda, progress)
    if obstacle or not original:
        return check_kernels(), whole.Outcome("not compared", obstacle or "")
    with whole.started(draft.against(original, plan)) as comparison:
        verdicts = check_kernels()
        progress("Comparing", 0, 1)
        return verdicts, comparison()


def _library(
    model: onnx.ModelProto,
    target: Toolchain,
    cuda: Sequence[Target],
    progress: Callable[[int, int], None] | None = None,
) -> tuple[list[Kernel], bytes]:
    domain, bodies = groups.stored(model)
    kernels = list(map(schedule, bodies))
    return kernels, build(kernels, domain, target, cuda, progress)


def _runnable(built: bytes, model: onnx.ModelProto, target: Toolchain, cuda: Sequence[Target]) -> bytes:
    """A library that is for another system is checked through a build of the same source for this one."""
    return built if target.runs_here else _library(model, toolchain.host(), cuda)[1]


def _verdicts(
    kernels: Sequence[Kernel],
    built: bytes,
    model: onnx.ModelProto,
    cuda: Sequence[Target],
    progress: Progress,
) -> dict[Body, bool]:
    """For each kernel, whether the check could compare any of its results."""
    if not kernels:
        return {}
    library, on_gpu = Library(built, toolchain.host().suffix), gpu.can_run(cuda)

    def check_all() -> bytes:
        compared = []
        for done, kernel in enumerate(kernels):
            progress("Checking", done, len(kernels))
            compared.append(_check(kernel, runners(library, kernel, on_gpu), model))
        return bytes(compared)

    # The same machine code on the same instruction sets passes again. A failure raises, and is not kept.
    recipe = ["verdicts", library.path.name, str(library.best_isa)]
    verdicts = check_all() if on_gpu else cached(recipe, check_all)
    return {kernel.body: bool(verdict) for kernel, verdict in zip(kernels, verdicts, strict=True)}


def _check(kernel: Kernel, ways: Sequence[Runner], model: onnx.ModelProto) -> bool:
    try:
        return check(kernel, ways) > 0
    except (WrongResult, KernelError) as error:
        names = groups.node_names(next(n for n in groups.calls(model) if n.op_type == kernel.body.name))
        raise OnnxfuseError(
            f"the kernel for the nodes {names[0]!r} to {names[-1]!r} failed its check: {error}; "
            "please report this, and use --skip to leave them out"
        ) from None
