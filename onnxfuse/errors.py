"""The errors that onnxfuse raises on purpose."""


class OnnxfuseError(Exception):
    """A failure whose message names its cause and is fit to show to a user."""


class Unsupported(OnnxfuseError):
    """A node cannot be part of a kernel. The message is the reason."""
