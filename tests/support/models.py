"""Writing small models, and looking at what the rewriters make of them."""

import numpy as np
import onnx

from onnxfuse.format import groups
from onnxfuse.format.body import Constant, Input, extract
from onnxfuse.kernels import backend
from onnxfuse.kernels.schedule import schedule
from onnxfuse.modelfile.read import read
from onnxfuse.modelfile.write import skeleton_of
from onnxfuse.rewriters.choosing import Choices
from onnxfuse.rewriters.fuse import fuse
from onnxfuse.rewriters.graphs import constant, is_op
from onnxfuse.rewriters.legality import read_on_host

DOMAIN = "ai.onnxfuse.test"


def parse(graph, opset=20, ir_version=10, **weights):
    """A model from a graph in ONNX's text syntax, without its name. Keywords add initializers."""
    imports = f'"" : {opset}' + "".join(f', "{d}" : 1' for d in ("com.microsoft", "acme") if f"{d}." in graph)
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> test {graph}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def rewritten(model, **choices):
    """The fused model, and the reason why each node that is left, by its label, is."""
    source = read(model)
    refusals = fuse(source.model, source.weights.array, DOMAIN, backend, Choices(**choices))
    fused = skeleton_of(source)
    for name, value in source.model.graph.initializers.items():
        fused.graph.initializer.append(onnx.numpy_helper.from_array(value.const_value.numpy(), name))
    return fused, {groups.label(node): reason for node, reason in refusals.items()}


def grouped_ops(model, **choices):
    fused, _ = rewritten(model, **choices)
    bodies = {body.name: body for body in groups.stored(fused)[1]}
    return [[step.op_type for step in bodies[node.op_type].steps] for node in groups.calls(fused)]


def reasons(model, **choices):
    return rewritten(model, **choices)[1]


def whole(model):
    """A model as one group, without the rewriters."""
    source = read(model).model

    nodes = [node for node in source.graph if not is_op(node, "Constant")]
    on_host, figures = read_on_host(nodes, source.opset_imports, backend), {}

    def figure(size):
        """A size named N40 is typically 40."""
        digits = str(size).removeprefix("N")
        return int(digits) if digits.isdigit() else figures.setdefault(digits, 40 + 16 * len(figures))

    def describe(value):
        if (tensor := constant(value)) is not None and (tensor.size == 1 or value in on_host):
            return Constant.of(tensor)
        typed = value if tensor is None else tensor
        if value in on_host:
            return Input.on_host(typed.dtype, typed.shape.numpy())
        typical = list(map(figure, typed.shape))
        return Input(typed.dtype, tuple(size == 1 for size in typed.shape), None, tuple(typical))

    return extract(nodes, source.graph.outputs, source.opset_imports, describe)


def kernel_of(model):
    return schedule(whole(parse(model) if isinstance(model, str) else model).body)
