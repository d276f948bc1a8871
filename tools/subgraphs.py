"""The benchmark subgraphs in tools/workloads, and inputs for them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

SIZES = ("small", "medium", "large")


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    model: onnx.ModelProto
    sizes: dict[str, dict[str, int]]

    def feeds(self, size):
        rng = np.random.default_rng(0)
        feeds = {}
        for value in self.model.graph.input:
            tensor = value.type.tensor_type
            shape = [dim.dim_value or self.sizes[size][dim.dim_param] for dim in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            if dtype.kind in "biu":
                feeds[value.name] = rng.integers(0, 256 if dtype == np.uint8 else 2, shape).astype(dtype)
            else:
                feeds[value.name] = rng.standard_normal(shape, np.float32).astype(dtype)
        return feeds


def workloads():
    found = []
    for path in sorted(Path(__file__).with_name("workloads").glob("*.onnxtxt")):
        model = onnx.parser.parse_model(path.read_text())
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        sizes = [
            {name: int(size) for name, size in (pair.split("=") for pair in group.split())}
            for group in metadata["sizes"].split(";")
        ]
        found.append(Workload(path.stem, metadata["kind"], model, dict(zip(SIZES, sizes, strict=True))))
    return found
