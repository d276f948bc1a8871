"""The errors that onnxfuse raises on purpose."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class OnnxfuseError(Exception):
    """A failure whose message names its cause and is fit to show to a user."""


class Unsupported(OnnxfuseError):
    """A node cannot be part of a kernel. The message is the reason."""


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


@contextmanager
def confined() -> Iterator[None]:
    """An odd node, or a fault of our own, costs only the group at hand."""
    try:
        yield
    except (ArithmeticError, LookupError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise Unsupported(f"its kernel could not be generated ({type(error).__name__}: {error})") from error


@contextmanager
def damage_reported() -> Iterator[None]:
    """A damaged model can trip the libraries that read it in more ways than can be checked for."""
    try:
        yield
    except (OnnxfuseError, OSError):
        raise
    except Exception as error:
        cause = root_cause(error)
        first_line = str(cause).partition("\n")[0]
        said = f"{type(cause).__name__}: {first_line[:200]}"
        raise OnnxfuseError(
            f"it seems damaged ({said}); if onnxruntime runs it, please report this"
        ) from error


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
