"""sentence-transformers on a fused model: python sentence_embeddings.py NAME_OR_FOLDER

It runs the model through optimum: pip install "sentence-transformers[onnx]<6" "transformers<4.58"
"""

import sys

import numpy as np
from sentence_transformers import SentenceTransformer

import onnxfuse

plain = SentenceTransformer(sys.argv[1], backend="onnx")
plain.save_pretrained("embedder")
result = onnxfuse.optimize("embedder/onnx/model.onnx")

fused = SentenceTransformer(
    "embedder",
    backend="onnx",
    model_kwargs={
        "file_name": "onnx/model.fused.onnx",
        "session_options": onnxfuse.session_options(result.model),
    },
)

sentences = ["the cat sat on the mat", "a dog"]
np.testing.assert_allclose(fused.encode(sentences), plain.encode(sentences), atol=1e-4)
print("the embeddings agree")
