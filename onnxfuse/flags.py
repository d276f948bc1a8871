"""The options that several commands take, and what their text stands for."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from onnxfuse.errors import OnnxfuseError, about


class DeviceName(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class TargetName(enum.StrEnum):
    """Those of `toolchain.TARGETS`, which is too slow to import for --help."""

    LINUX_X86_64 = "linux-x86_64"
    LINUX_AARCH64 = "linux-aarch64"
    MACOS_ARM64 = "macos-arm64"
    WINDOWS_X86_64 = "windows-x86_64"


Target = Annotated[TargetName | None, Option(help="The system to build for. [default: this one]")]
Device = Annotated[DeviceName, Option(help="What to fuse for; auto means cuda where a GPU is usable.")]
Architectures = Annotated[
    str,
    Option("--cuda-arch", metavar="80,90", help="The GPUs to build cubins for. [default: the common ones]"),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME:1,3,224,224", help="An input's typical shape; not frozen in."),
]
Inputs = Annotated[list[str] | None, Option("--input", metavar="NAME:FILE.npy", help="A typical input.")]
Skip = Annotated[
    list[str] | None, Option(metavar="OP_OR_NODE", help="An op type or a node to leave out of groups.")
]
FuseAll = Annotated[bool, Option("--fuse-all", help="Group all that can be, faster or not.")]
Threads = Annotated[
    int,
    Option(
        min=0, metavar="N", show_default=False, help="Threads to time with. [default: onnxruntime's choice]"
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]


def choices(
    device: DeviceName,
    shapes: Sequence[str] | None,
    inputs: Sequence[str] | None,
    skip: Sequence[str] | None,
    fuse_all: bool,
) -> dict[str, Any]:
    """The keywords that steer what is fused, as `optimize`, `explain` and `bench` take them."""
    return {
        "device": device.value,
        "shapes": dict(map(_named_shape, shapes or ())),
        "inputs": dict(map(_named_array, inputs or ())),
        "skip": skip or (),
        "fuse_all": fuse_all,
    }


def architectures(text: str) -> list[int]:
    numbers = re.sub(r"sm_|\.", "", text).replace(",", " ").split()
    if not all(map(str.isdecimal, numbers)):
        raise typer.BadParameter(f"{text!r} is not like 80,90", param_hint="--cuda-arch")
    return [int(number) for number in numbers]


def _named_shape(text: str) -> tuple[str, list[int]]:
    if not (match := re.fullmatch(r"(.+): *[\[(]? *((?:\d+[x, ]*)*+)[\])]?", text)):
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
