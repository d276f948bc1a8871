"""Two models' libraries on one SessionOptions, as an encoder and its decoder often share."""

import numpy as np
import onnx
import onnxruntime

import onnxfuse

# Mu-law companding, and its inverse.
GRAPHS = {
    "encoder": "s = Sign(x)  a = Abs(x)  b = Mul(a, mu)  c = Add(b, one)  d = Log(c)  y = Mul(s, d)",
    "decoder": "s = Sign(x)  a = Abs(x)  b = Exp(a)  c = Sub(b, one)  d = Div(c, mu)  y = Mul(s, d)",
}
for name, nodes in GRAPHS.items():
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        {name} (float[N] x) => (float[N] y) <float mu = {{255}}, float one = {{1}}> {{ {nodes} }}
    """)
    onnxfuse.optimize(model, f"{name}.onnx")

options = onnxfuse.session_options("encoder.onnx", "decoder.onnx")
encoder = onnxruntime.InferenceSession("encoder.onnx", options, providers=["CPUExecutionProvider"])
decoder = onnxruntime.InferenceSession("decoder.onnx", options, providers=["CPUExecutionProvider"])

sound = np.sin(np.arange(16_000, dtype=np.float32) / 10)
(code,) = encoder.run(None, {"x": sound})
np.testing.assert_allclose(decoder.run(None, {"x": code})[0], sound, atol=1e-5)
print("the decoder undoes the encoder")
