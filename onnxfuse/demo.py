"""A built-in model to optimise, check and time."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxfuse.api import optimize
from onnxfuse.errors import OnnxfuseError
from onnxfuse.pipeline import Progress
from onnxfuse.sessions import runtime, session
from onnxfuse.timing import race

# The block that neural vocoders repeat: a per-channel affine map, the Snake activation, and a residual.
_MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
demo (float[1,C,T] x, float[1,C,1] gain, float[1,C,1] bias, float[1,C,1] alpha) => (float[1,C,T] y)
<float two = {2.0}>
{
  scaled = Mul(x, gain)
  styled = Add(scaled, bias)
  phase = Mul(alpha, styled)
  wave = Sin(phase)
  power = Pow(wave, two)
  ripple = Div(power, alpha)
  snake = Add(styled, ripple)
  y = Add(x, snake)
}
"""
_CHANNELS, _SAMPLES = 128, 4000


def run(progress: Progress) -> tuple[dict[str, Any], dict[str, float]]:
    """The optimisation's report, and the seconds that a run takes before and after it."""
    model = onnx.parser.parse_model(_MODEL)
    rng = np.random.default_rng(0)
    feeds = {
        name: rng.uniform(0.5, 2, (1, _CHANNELS, 1)).astype(np.float32) for name in ("gain", "bias", "alpha")
    }
    feeds["x"] = rng.standard_normal((1, _CHANNELS, _SAMPLES), np.float32)

    original = runtime().InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    with tempfile.TemporaryDirectory() as folder:
        result = optimize(model, Path(folder, "demo.fused.onnx"), device="cpu", progress=progress)
        fused = session(result.model)
    if not np.allclose(fused.run(None, feeds)[0], original.run(None, feeds)[0], rtol=1e-5, atol=1e-5):
        raise OnnxfuseError("the fused demo differs from the original; please report this")
    progress("Timing", 0, 1)
    seconds = race(
        {"original": lambda: original.run(None, feeds), "fused": lambda: fused.run(None, feeds)}, 3
    )
    return result.report, seconds
