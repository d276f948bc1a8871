"""A built-in model to optimise, check and time."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxfuse.api import bench, optimize
from onnxfuse.pipeline import Progress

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


def run(progress: Progress) -> dict[str, Any]:
    """The report that `optimize --bench` would give, but with no files to ship and no group undone."""
    rng = np.random.default_rng(0)
    inputs = {
        name: rng.uniform(0.5, 2, (1, _CHANNELS, 1)).astype(np.float32) for name in ("gain", "bias", "alpha")
    }
    inputs["x"] = rng.standard_normal((1, _CHANNELS, _SAMPLES), np.float32)
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
        model, output = onnx.parser.parse_model(_MODEL), Path(folder, "demo.fused.onnx")
        result = optimize(model, output, device="cpu", inputs=inputs, progress=progress)
        measured = bench(output, device="cpu", inputs=inputs, progress=progress)
    return result.report | {"files": [], "bench": measured, "undone": []}
