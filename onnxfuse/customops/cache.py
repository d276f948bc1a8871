"""A per-user store of build products, named by their content. Any number of processes may share it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

from onnxfuse.files import staged

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder(name: str) -> Path:
    path = Path(os.environ.get("ONNXFUSE_CACHE") or platformdirs.user_cache_dir("onnxfuse")).absolute() / name
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def cached(recipe: Iterable[str], make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which `recipe` determines. An entry starts with its digest, so damage shows."""
    path = folder("built") / hashlib.sha256("\0".join(recipe).encode()).hexdigest()
    entry = path.read_bytes() if path.exists() else b""
    if entry[:_DIGEST_BYTES] == hashlib.sha256(entry[_DIGEST_BYTES:]).digest():
        return entry[_DIGEST_BYTES:]
    product = make()
    _put(path, hashlib.sha256(product).digest() + product)
    return product


def loadable(library: bytes, suffix: str) -> Path:
    """A copy to load. A process crashes if a loaded file changes, and ignores a new file at an old path."""
    path = folder("loaded") / (hashlib.sha256(library).hexdigest()[:32] + suffix)
    if not path.exists() or path.read_bytes() != library:
        _put(path, library)
    return path


def _put(path: Path, content: bytes) -> None:
    try:
        with staged(path) as draft:
            draft.write_bytes(content)
    except PermissionError:
        # Windows cannot replace a file that another process has just put there, and has open.
        if not path.exists() or path.read_bytes() != content:
            raise
