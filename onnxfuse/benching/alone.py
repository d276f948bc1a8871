"""One group against its own nodes, outside the model.

In a whole model's time, a group's part is lost in the noise. The profiler cannot weigh it either: it adds to
each node's time, and onnxruntime renames the nodes that it rewrites.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxfuse.benching.setting import Setting
from onnxfuse.checking.whole import Job
from onnxfuse.format.body import Array, Body
from onnxfuse.format.protos import graphs
from onnxfuse.sessions import runtime
from onnxfuse.timing import Duel, duel

# Brief, since a model may have hundreds of groups to time.
SECONDS, PAIRS = 0.1, 15


def real_operands(
    job: Job, setting: Setting, feeds: Mapping[str, Array], names: Collection[str]
) -> dict[str, Array]:
    """The values of the main graph that have these names, in a run of the fused model."""
    if not names:
        return {}
    results = {value.name for value in job.skeleton.graph.output}
    more = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in names if name not in results])
    options = setting.options(job.library)
    folder = str(job.fused.absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    # Protobuf merges messages that follow one another.
    session = setting.session(
        job.fused.read_bytes() + onnx.ModelProto(graph=more).SerializeToString(), options
    )
    return dict(zip(names, session.run(list(names), feeds), strict=True))


def made_up_operands(body: Body, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """For a group inside If, Loop or Scan, whose values cannot be had. One is a fair divisor and index."""
    return [
        np.ones(shape, kind.dtype.numpy())
        if kind.fixed is None
        else np.array(kind.typical, kind.dtype.numpy()).reshape(shape)
        for kind, shape in zip(body.inputs, shapes, strict=True)
    ]


def time_alone(job: Job, setting: Setting, node: onnx.NodeProto, body: Body, arrays: Sequence[Array]) -> Duel:
    """The nodes come first in the duel, and the kernel second."""
    model, feeds = _model(job.skeleton, node, arrays)
    on_host = {f"x{k}" for k, kind in enumerate(body.inputs) if kind.fixed is not None}

    def bound(options: Any) -> Callable[[], object]:
        """No tensor is copied to or from the device in a call."""
        session = setting.session(model, options)
        binding = session.io_binding()
        for name, array in feeds.items():
            where = "cpu" if name in on_host else setting.device.value
            binding.bind_ortvalue_input(name, runtime().OrtValue.ortvalue_from_numpy(array, where))
        for output in session.get_outputs():
            binding.bind_output(output.name, setting.device.value)
        return partial(session.run_with_iobinding, binding)

    return duel(bound(setting.options()), bound(setting.options(job.library)), SECONDS, PAIRS)


def _model(
    fused: onnx.ModelProto, node: onnx.NodeProto, arrays: Sequence[Array]
) -> tuple[bytes, dict[str, Array]]:
    """A model of one group, and its inputs.

    Weights stay constant and last axes fixed, which is what onnxruntime needs to apply its own fusions.
    """
    names = [f"x{k}" for k in range(len(arrays))]
    call = helper.make_node(
        node.op_type, names, [f"y{k}" for k in range(len(node.output))], domain=node.domain
    )
    call.attribute.extend(node.attribute)
    graph = helper.make_graph([call], "group", [], [onnx.ValueInfoProto(name=name) for name in call.output])
    feeds, weights = {}, _weights(fused, node)
    for name, own, array in zip(names, node.input, arrays, strict=True):
        if own in weights:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            shape = [None] * (array.ndim - 1) + list(array.shape[-1:])
            graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
            )
            feeds[name] = array
    functions = [function for function in fused.functions if function.name == node.op_type]
    model = helper.make_model(
        graph, ir_version=fused.ir_version, opset_imports=fused.opset_import, functions=functions
    )
    return model.SerializeToString(), feeds


def _weights(model: onnx.ModelProto, node: onnx.NodeProto) -> set[str]:
    """The node's operands that are neither computed nor given."""
    weights = set(node.input)
    for graph in graphs(model):
        weights -= {value.name for value in graph.input}
        weights -= {name for other in graph.node if other.op_type != "Constant" for name in other.output}
    return weights
