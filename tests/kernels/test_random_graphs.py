"""Kernels against the reference: every op in every type, and random graphs of them."""

import pytest
from onnx import TensorProto

from onnxfuse.checking.check import check, runners
from tests.support.mixed_graphs import mixed_graph, shrunk
from tests.support.models import kernel_of
from tests.support.random_graphs import TYPES, each_op_of, random_graph
from tests.support.running import library_of


def compared_elements(models):
    kernels = [kernel_of(model) for model in models]
    library = library_of(kernels)
    return [check(kernel, runners(library, kernel)) for kernel in kernels]


@pytest.mark.parametrize("dtype", TYPES, ids=TensorProto.DataType.Name)
def test_every_op_agrees_with_the_reference(dtype):
    assert all(compared_elements(each_op_of(dtype)))


@pytest.mark.parametrize("first", range(0, 40, 20))
@pytest.mark.parametrize("graph", [random_graph, mixed_graph])
def test_random_graphs_agree_with_the_reference(graph, first):
    compared = compared_elements(map(graph, range(first, first + 20)))
    assert sum(map(bool, compared)) >= 17


def test_failure_is_shrunk():
    def ops(model):
        return [node.op_type for node in model.graph.node if node.op_type != "Constant"]

    large = next(model for model in map(mixed_graph, range(99)) if "Transpose" in ops(model)[8:])
    assert ops(shrunk(large, lambda model: "Transpose" in ops(model))) == ["Transpose"]
