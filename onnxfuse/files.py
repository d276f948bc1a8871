"""Where our files go, and writing them so that nobody ever sees a half-written one."""

from __future__ import annotations

import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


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


def library_path(model: Path, suffix: str) -> Path:
    """Where a fused model's library is."""
    return model.with_name(model.name.removesuffix(".onnx") + suffix)
