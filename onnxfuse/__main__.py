"""`python -m onnxfuse`."""

from onnxfuse.cli import app

app(prog_name="onnxfuse")
