"""Where our files go, and writing them so that nobody ever sees a half-written one."""

from __future__ import annotations

import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onnxfuse.errors import OnnxfuseError


def check_destinations(files: Sequence[Path], originals: Sequence[Path]) -> None:
    """Raises unless the files, all of one folder, can be written without harm to the originals."""
    if not files[-1].parent.is_dir():
        raise OnnxfuseError(f"the output's folder {str(files[-1].parent)!r} does not exist")
    for path in filter(Path.exists, files):
        if not path.is_file():
            raise OnnxfuseError(f"{str(path)!r} is in the way, and is not a file; choose another output")
        if any(original.exists() and path.samefile(original) for original in originals):
            raise OnnxfuseError(f"writing {str(path)!r} would overwrite the original; choose another output")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A draft, which takes the path's place only if the block succeeds."""
    draft = path.with_name(f".onnxfuse-{secrets.token_hex(8)}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def staged_together(paths: Sequence[Path]) -> Iterator[Path]:
    """A folder in which to write files of one folder, under their own names. The last is moved out last.

    Its old version goes first, so whoever finds it, even after a kill, finds the rest that belong to it.
    """
    with tempfile.TemporaryDirectory(prefix=".onnxfuse-", dir=paths[-1].parent) as folder:
        yield Path(folder)
        paths[-1].unlink(missing_ok=True)
        for path in paths:
            Path(folder, path.name).replace(path)


def weights_path(model: Path) -> Path:
    """Where the external tensors of a model that we write go."""
    return model.with_name(f"{model.name}.data")


def library_path(model: Path, suffix: str) -> Path:
    """Where a fused model's library is."""
    return model.with_name(model.name.removesuffix(".onnx") + suffix)
