"""The command line. The stages are imported when a command needs them, so that --help is quick."""

from __future__ import annotations

import enum
import json
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxfuse
from onnxfuse import terminal
from onnxfuse.errors import OnnxfuseError, about

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


class Device(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


DeviceOption = Annotated[
    Device, typer.Option(help="What to fuse for; auto means cuda where a GPU is usable.")
]
Architectures = Annotated[
    str,
    typer.Option(
        "--cuda-arch", metavar="80,90", help="The GPUs to build cubins for. [default: the common ones]"
    ),
]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("onnxfuse", version("onnxfuse"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Fuse the memory-bound subgraphs of ONNX models into generated kernels for onnxruntime."""


@app.command()
def optimize(
    model: Annotated[Path, typer.Argument(help="The ONNX model. It is never changed.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The fused model. [default: MODEL.fused.onnx]")
    ] = None,
    device: DeviceOption = Device.AUTO,
    cuda_arch: Architectures = "",
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:1,3,224,224", help="An input's typical shape; not frozen in."),
    ] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", metavar="NAME:FILE.npy", help="A typical input.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="OP_OR_NODE", help="An op type or a node to leave out of groups."),
    ] = None,
    fuse_all: Annotated[
        bool, typer.Option("--fuse-all", help="Group all that can be, faster or not.")
    ] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Check neither the kernels nor the model.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Write a fused model and the library of its kernels."""
    shapes = dict(map(_named_shape, shape or ()))
    with _one_line_errors(), terminal.progress_bar() as progress:
        result = onnxfuse.optimize(
            model,
            output,
            device=device.value,
            cuda_architectures=_architectures(cuda_arch),
            shapes=shapes,
            inputs=dict(map(_named_array, inputs or ())),
            skip=skip or (),
            fuse_all=fuse_all,
            check=not no_check,
            progress=progress,
        )
    if as_json:
        print(json.dumps(result.report, indent=2))
    else:
        terminal.show_changes(result.report)
        terminal.show_files(result.report)


@app.command()
def build(
    fused: Annotated[Path, typer.Argument(help="A model that `onnxfuse optimize` wrote.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The library.")] = None,
    device: DeviceOption = Device.AUTO,
    cuda_arch: Architectures = "",
) -> None:
    """Write a fused model's library again, from that model alone."""
    from onnxfuse import api

    architectures = _architectures(cuda_arch)
    with _one_line_errors(), terminal.progress_bar() as progress:
        library = api.build(
            fused, output, device=device.value, cuda_architectures=architectures, progress=progress
        )
    terminal.show_files({"files": [str(fused), str(library)]})


@app.command()
def demo() -> None:
    """Optimise, check and time a built-in model."""
    from onnxfuse.demo import run

    with _one_line_errors(), terminal.progress_bar() as progress:
        report, seconds = run(progress)
    terminal.show_changes(report)
    terminal.show_times(seconds)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    # A pipeline's timeout then clears the drafts away, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    except OnnxfuseError as error:
        terminal.console(stderr=True).print(f"onnxfuse: {terminal.printable(str(error))}")
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _architectures(text: str) -> list[int]:
    numbers = re.sub(r"sm_|\.", "", text).replace(",", " ").split()
    if not all(map(str.isdecimal, numbers)):
        raise typer.BadParameter(f"{text!r} is not like 80,90", param_hint="--cuda-arch")
    return [int(number) for number in numbers]


def _named_shape(text: str) -> tuple[str, list[int]]:
    if not (match := re.fullmatch(r"(.+):[\[(]?((?:\d+[x, ]*)*+)[\])]?", text)):
        raise typer.BadParameter(f"{text!r} is not like NAME:1,3,224,224", param_hint="--shape")
    return match[1], [int(size) for size in re.findall(r"\d+", match[2])]


def _named_array(text: str) -> tuple[str, Any]:
    import numpy as np

    # Names hold colons, and so do Windows' paths.
    splits = [(text[: colon.start()], text[colon.end() :]) for colon in re.finditer(":", text)]
    if not splits:
        raise typer.BadParameter(f"{text!r} is not like NAME:FILE.npy", param_hint="--input")
    name, path = next((split for split in splits if Path(split[1]).is_file()), splits[-1])
    with about(path):
        try:
            return name, np.lib.format.open_memmap(path, "r")
        except ValueError:
            raise OnnxfuseError("it is not a .npy file of numbers") from None
