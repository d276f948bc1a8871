"""The benchmark subgraphs in tools/workloads, and inputs for them."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

SIZES = ("small", "medium", "large")
# Longer inputs repeat. A prime, so that rows still differ.
DISTINCT = 1_000_003
# What integers stay below. The other types are masks and labels.
INTEGERS = {"uint8": 256, "int32": 20_000}


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    model: onnx.ModelProto
    sizes: dict[str, dict[str, int]]
    positive: list[str]  # the inputs that lie between 0 and 1
    held_out: bool  # whether it is kept out of tuning

    def feeds(self, size):
        """Besides SIZES there is "full": the large size, with one dimension grown to fill a GPU."""
        dims = dict(self.sizes["large" if size == "full" else size])
        if size == "full":
            first = next(iter(dims))
            names = [dim.dim_param for dim in self.model.graph.input[0].type.tensor_type.shape.dim]
            is_square = names.count(first) > 1
            dims[first] *= 4 if is_square else 16
        rng = np.random.default_rng(0)
        feeds = {}
        for value in self.model.graph.input:
            tensor = value.type.tensor_type
            shape = [dim.dim_value or dims[dim.dim_param] for dim in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            count = min(math.prod(shape), DISTINCT)
            if dtype.kind in "biu":
                values = rng.integers(0, INTEGERS.get(dtype.name, 2), count)
            elif value.name in self.positive:
                values = rng.uniform(0.05, 1, count)
            else:
                values = rng.standard_normal(count, np.float32)
            feeds[value.name] = np.resize(values.astype(dtype), shape)
        return feeds

    def in_float16(self):
        model = copy.deepcopy(self.model)
        for value in [*model.graph.input, *model.graph.output]:
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT:
                tensor.CopyFrom(
                    onnx.numpy_helper.from_array(np.float16(onnx.numpy_helper.to_array(tensor)), tensor.name)
                )
        for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
            if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
                attribute.i = onnx.TensorProto.FLOAT16
        return replace(self, model=model)


def workloads():
    found = []
    for path in sorted(Path(__file__).with_name("workloads").rglob("*.onnxtxt")):
        model = onnx.parser.parse_model(path.read_text())
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        sizes = [
            {name: int(size) for name, size in (pair.split("=") for pair in group.split())}
            for group in metadata["sizes"].split(";")
        ]
        by_name, positive = dict(zip(SIZES, sizes, strict=True)), metadata.get("positive", "").split()
        held_out = path.parent.name == "held_out"
        found.append(Workload(path.stem, metadata["kind"], model, by_name, positive, held_out))
    return found
