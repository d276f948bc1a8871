"""An onnx-graphsurgeon Graph is fused, and the fused model is edited again. Needs onnx-graphsurgeon."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

import onnxfuse

x = gs.Variable("x", np.float32, ["rows", 256])
y = gs.Variable("y", np.float32, ["rows", 256])
graph = gs.Graph(inputs=[x], outputs=[y], opset=20, ir_version=10)
soft = graph.layer(op="Softplus", inputs=[x], outputs=["soft"])
gate = graph.layer(op="Tanh", inputs=soft, outputs=["gate"])
graph.layer(op="Mul", inputs=[x, *gate], outputs=[y])

result = onnxfuse.optimize(graph, "mish.onnx")

# The groups survive the round trip, so the library still serves. Edit around them, and not inside them.
fused = gs.import_onnx(onnx.load(result.model))
best = gs.Variable("best", np.int64, ["rows"])
fused.layer(op="ArgMax", inputs=fused.outputs, outputs=[best], attrs={"axis": 1, "keepdims": 0})
fused.outputs = [best]
onnx.save(gs.export_onnx(fused.cleanup().toposort()), result.model)

session = onnxfuse.session(result.model)
scores = np.random.default_rng(0).standard_normal((8, 256), np.float32)
np.testing.assert_array_equal(session.run(None, {"x": scores})[0], scores.argmax(1))
print(f"{result.model} runs after its edit")
