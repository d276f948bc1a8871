"""ONNX's own node tests, for the ops and types that kernels have."""

import copy
import dataclasses
import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from onnxfuse.kernels.dtypes import SUPPORTED
from onnxfuse.kernels.ops import knows, lookup
from onnxfuse.kernels.ops.table import Role
from onnxfuse.rewriters.graphs import constant


def _applies(case):
    graph = case.model.graph
    ops = [node for node in graph.node if node.op_type != "Constant"]
    types = [value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]]
    training = "training" in case.name or case.name == "test_dropout_default_mask_old"
    # Written out as log(sum(exp)), the formula itself loses what these cases look for.
    if "small_log_probability" in case.name and "_expanded" in case.name:
        return False
    # Of all the ways to resize, a kernel only repeats elements.
    if case.name.startswith("test_resize") and not case.name.startswith(
        "test_resize_upsample_scales_nearest"
    ):
        return False
    return ops and all(knows(n.domain, n.op_type) for n in ops) and set(types) <= SUPPORTED and not training


def _frozen(case):
    """The case with constants for the inputs that give axes or scales, as every exporter writes them."""
    model, feeds = copy.deepcopy(case.model), feeds_of(case)
    opset = next(opset.version for opset in model.opset_import if not opset.domain)
    fixed = {
        name
        for node in model.graph.node
        for k, name in enumerate(node.input)
        if name in feeds and lookup(node.domain, node.op_type, opset).role(k) is Role.FIXED
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(feeds.pop(name), name) for name in sorted(fixed)
    )
    inputs = [value for value in model.graph.input if value.name not in fixed]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    return dataclasses.replace(case, model=model, data_sets=[(list(feeds.values()), case.data_sets[0][1])])


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return [_frozen(case) for case in collect_testcases(None) if _applies(case)]


def arrays(values):
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values
    ]


def feeds_of(case):
    return dict(
        zip([value.name for value in case.model.graph.input], arrays(case.data_sets[0][0]), strict=True)
    )


def run_as_one_kernel(case, group, run):
    """`group` is `whole(case.model)`, and `run` takes its inputs."""
    feeds = feeds_of(case)
    return run([feeds[v.name] if v.name in feeds else constant(v).numpy() for v in group.inputs])


def assert_conforms(case, outputs):
    for actual, wanted in zip(outputs, arrays(case.data_sets[0][1]), strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), case.name
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, wanted, err_msg=case.name)
        else:
            # The expected halves were rounded after every operation, and ours only once.
            tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(wanted.dtype.name, 0)
            rtol, atol = max(case.rtol, tolerance), max(case.atol, tolerance)
            np.testing.assert_allclose(np.float64(actual), np.float64(wanted), rtol, atol, err_msg=case.name)
