"""Calls of the model's own functions, written out.

A function takes any types and ranks, and a kernel does not.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from graphlib import CycleError, TopologicalSorter
from itertools import chain

import onnx_ir as ir
from onnx_ir.passes import PassError
from onnx_ir.passes.common import InlinePass

from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import schema_of

# Functions that call each other many times over can stand for any number of nodes.
MAX_NODES = 500_000


def inline(model: ir.Model, knows: Callable[[str, str], bool], skip: Collection[str]) -> None:
    """Only functions with an op that can fuse. Every definition stays as it was."""
    functions = model.functions
    sizes = _sizes(model)
    wanted: set[ir.OperatorIdentifier] = set()
    for key in sizes:
        # onnxruntime prefers a kernel of its own to the function of the same name.
        is_builtin = key[0] == "com.microsoft" or schema_of(
            key[0], key[1], model.opset_imports.get(key[0], 1)
        )
        fuses = any(
            knows(n.domain, n.op_type) or n.op_identifier() in wanted for n in functions[key].all_nodes()
        )
        agrees = all(model.opset_imports.get(d, v) == v for d, v in functions[key].opset_imports.items())
        if fuses and agrees and not is_builtin and key[1] not in skip:
            wanted.add(key)
    added = sum(sizes[key] for node in model.graph.all_nodes() if (key := node.op_identifier()) in wanted)
    if not 0 < added <= MAX_NODES:
        return
    originals = [ir.serde.serialize_function(function) for function in functions.values()]
    for node in chain(model.graph.all_nodes(), *(function.all_nodes() for function in functions.values())):
        if (key := node.op_identifier()) in wanted:
            _restore_results(node, functions[key])
    try:
        InlinePass(lambda function: function.identifier() in wanted)(model)
    except (PassError, ValueError, RuntimeError) as error:
        raise OnnxfuseError(
            f"it is not a valid model: {str(error.__cause__ or error).splitlines()[0]}"
        ) from None
    functions.clear()
    functions.update(
        (function.identifier(), function) for function in map(ir.serde.deserialize_function, originals)
    )


def _restore_results(call: ir.Node, function: ir.Function) -> None:
    """A call may leave results out, which the inliner does not expect. It names those that have no name."""
    call.resize_outputs(max(len(call.outputs), len(function.outputs)))
    for value in call.outputs:
        value.name = value.name or None


def _sizes(model: ir.Model) -> dict[ir.OperatorIdentifier, int]:
    """How many nodes each function stands for, callees first."""
    calls = {
        key: [node.op_identifier() for node in function.all_nodes()]
        for key, function in model.functions.items()
    }
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in filter(calls.__contains__, TopologicalSorter(calls).static_order()):
            sizes[key] = sum(sizes.get(callee, 1) for callee in calls[key])
    except CycleError:
        raise OnnxfuseError("it is not a valid model: one of its functions calls itself") from None
    return sizes
