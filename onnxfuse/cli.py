"""The command line. All else is imported when a command needs it, so that --help is quick."""

from __future__ import annotations

import gc
import json
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import onnxfuse
from onnxfuse import flags, summaries, terminal
from onnxfuse.errors import OnnxfuseError

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

Fused = Annotated[Path, Argument(help="A model that `onnxfuse optimize` wrote.")]
EitherModel = Annotated[Path, Argument(help="An ONNX model, fused or not. It is never changed.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("onnxfuse", version("onnxfuse"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fuse the memory-bound subgraphs of ONNX models into generated kernels for onnxruntime."""
    # A graph is a great many objects that all live to the end, so looking for garbage often only takes time.
    gc.set_threshold(100_000)


@app.command()
def optimize(
    model: Annotated[Path, Argument(help="The ONNX model. It is never changed.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The fused model. [default: MODEL.fused.onnx]")
    ] = None,
    device: flags.Device = flags.DeviceName.AUTO,
    target: flags.Target = None,
    cuda_arch: flags.Architectures = "",
    shapes: flags.Shapes = None,
    inputs: flags.Inputs = None,
    skip: flags.Skip = None,
    fuse_all: flags.FuseAll = False,
    no_check: Annotated[bool, Option("--no-check", help="Check neither the kernels nor the model.")] = False,
    bench: Annotated[
        bool, Option("--bench", help="Time the model, and undo groups that are slower.")
    ] = False,
    threads: flags.Threads = 0,
    as_json: flags.Json = False,
) -> None:
    """Write a fused model and the library of its kernels."""
    with _working() as progress:
        result = onnxfuse.optimize(
            model,
            output,
            target=target and target.value,
            cuda_architectures=flags.architectures(cuda_arch),
            check=not no_check,
            bench=bench,
            threads=threads,
            progress=progress,
            **flags.choices(device, shapes, inputs, skip, fuse_all),
        )
    _show(result.report, as_json, summaries.optimised)


@app.command()
def explain(
    model: EitherModel,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page that draws each group.")
    ] = None,
    source: Annotated[
        str | None, Option(metavar="GROUP", help="Print the code of a group, or of the one with this node.")
    ] = None,
    device: flags.Device = flags.DeviceName.AUTO,
    shapes: flags.Shapes = None,
    inputs: flags.Inputs = None,
    skip: flags.Skip = None,
    fuse_all: flags.FuseAll = False,
    as_json: flags.Json = False,
) -> None:
    """Say what fuses, what does not, and why."""
    with _working():
        choices = flags.choices(device, shapes, inputs, skip, fuse_all)
        explained = onnxfuse.explain(model, source=source, html=html, **choices)
    _show(explained, as_json, summaries.explained if source is None else summaries.sources)


@app.command()
def bench(
    model: EitherModel,
    threads: flags.Threads = 0,
    device: flags.Device = flags.DeviceName.AUTO,
    shapes: flags.Shapes = None,
    inputs: flags.Inputs = None,
    skip: flags.Skip = None,
    fuse_all: flags.FuseAll = False,
    as_json: flags.Json = False,
) -> None:
    """Time a model with and without fusion."""
    with _working() as progress:
        choices = flags.choices(device, shapes, inputs, skip, fuse_all)
        measured = onnxfuse.bench(model, threads=threads, progress=progress, **choices)
    _show(measured, as_json, summaries.measured)


@app.command()
def build(
    fused: Fused,
    output: Annotated[Path | None, Option("--output", "-o", help="The library.")] = None,
    device: flags.Device = flags.DeviceName.AUTO,
    target: flags.Target = None,
    cuda_arch: flags.Architectures = "",
    as_json: flags.Json = False,
) -> None:
    """Write a fused model's library again, from that model alone."""
    with _working() as progress:
        architectures = flags.architectures(cuda_arch)
        library = onnxfuse.build(
            fused,
            output,
            device=device.value,
            target=target and target.value,
            cuda_architectures=architectures,
            progress=progress,
        )
    _show({"files": [str(library)]}, as_json, summaries.written)


@app.command()
def unfuse(
    fused: Fused,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The plain model. [default: MODEL.unfused.onnx]")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Write a fused model with plain ONNX nodes again."""
    with _working():
        files = onnxfuse.unfuse(fused, output)
    _show({"files": list(map(str, files))}, as_json, summaries.written)


@app.command()
def demo(as_json: flags.Json = False) -> None:
    """Optimise, check and time a built-in model."""
    from onnxfuse.demo import run

    with _working() as progress:
        report = run(progress)
    _show(report, as_json, summaries.optimised)


def _show(
    data: Mapping[str, Any], as_json: bool, as_text: Callable[[Mapping[str, Any]], Iterator[str]]
) -> None:
    terminal.write(json.dumps(data, indent=2).splitlines() if as_json else as_text(data))


@contextmanager
def _working() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function to report progress to, and turns a failure into one line and status 1."""
    # A pipeline's timeout then clears the drafts away, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with terminal.progress_bar() as progress:
            yield progress
    except OnnxfuseError as error:
        print(f"onnxfuse: {terminal.printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, before)
