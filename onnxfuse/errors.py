"""The errors that onnxfuse raises on purpose."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class OnnxfuseError(Exception):
    """A failure whose message names its cause and is fit to show to a user."""


class Unsupported(OnnxfuseError):
    """A node cannot be part of a kernel. The message is the reason."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Names the file that the errors in a block concern, and makes the system's errors ours."""
    prefix = f"{str(subject)!r}: " if isinstance(subject, str | os.PathLike) else ""
    try:
        yield
    except OnnxfuseError as error:
        raise OnnxfuseError(f"{prefix}{error}") from None
    except OSError as error:
        named = f"{error.filename!r}: " if error.filename else prefix
        raise OnnxfuseError(f"{named}{error.strerror or error}") from None
