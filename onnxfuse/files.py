"""Where our files go, and writing them so that nobody ever sees a half-written one."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """A draft for each path. They take the paths' places, in order, only if the block succeeds."""
    drafts = [path.with_name(f".onnxfuse-{secrets.token_hex(8)}") for path in paths]
    try:
        yield drafts
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def library_path(model: Path, suffix: str) -> Path:
    """Where a fused model's library is."""
    return model.with_name(model.name.removesuffix(".onnx") + suffix)
