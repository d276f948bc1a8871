"""One path, optimised twice in one process, as when a notebook's cell runs again."""

import numpy as np
import onnx

import onnxfuse


def cell(activation: str):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        gated (float[N] x) => (float[N] y) {{ gate = {activation}(x)  y = Mul(x, gate) }}
    """)
    # `session` loads a copy of the library. Under its own path, the process would keep the first one.
    return onnxfuse.session(onnxfuse.optimize(model, "gated.onnx").model)


first = cell("Tanh")
second = cell("Sin")

x = np.linspace(-3, 3, 1000, dtype=np.float32)
np.testing.assert_allclose(first.run(None, {"x": x})[0], x * np.tanh(x), atol=1e-6)
np.testing.assert_allclose(second.run(None, {"x": x})[0], x * np.sin(x), atol=1e-6)
print("each session runs its own kernel")
