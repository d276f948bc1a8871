"""Calls of the model's own functions, written out.

A function takes any types and ranks, and a kernel does not.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import chain

import onnx_ir as ir
from onnx_ir.passes import PassError
from onnx_ir.passes.common import InlinePass

from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import schema_of

# Functions that call each other many times over can stand for any number of nodes.
MAX_NODES = 500_000


def inline(
    model: ir.Model, knows: Callable[[str, str], bool], skip: Collection[str]
) -> dict[ir.OperatorIdentifier, str]:
    """Only functions with an op that can fuse. Every definition stays as it was.

    Returns those that have such an op and cannot be written out, each with the reason.
    """
    sizes = _sizes(model)
    wanted, refusals = _choose(model, sizes, knows, skip)
    added = sum(sizes[key] for node in model.graph.all_nodes() if (key := node.op_identifier()) in wanted)
    if added > MAX_NODES:
        reason = f"the model's calls, written out, would be more than {MAX_NODES:,} nodes"
        return refusals | dict.fromkeys(wanted, reason)
    if added:
        _write_out(model, wanted)
    return refusals


def _choose(
    model: ir.Model,
    callees_first: Iterable[ir.OperatorIdentifier],
    knows: Callable[[str, str], bool],
    skip: Collection[str],
) -> tuple[set[ir.OperatorIdentifier], dict[ir.OperatorIdentifier, str]]:
    """The functions to write out, and those that only their opsets, or their callees', keep from it."""
    wanted: set[ir.OperatorIdentifier] = set()
    refusals: dict[ir.OperatorIdentifier, str] = {}
    for key in callees_first:
        domain, name, _ = key
        # onnxruntime prefers a kernel of its own to the function of the same name.
        is_builtin = domain == "com.microsoft" or schema_of(domain, name, model.opset_imports.get(domain, 1))
        if is_builtin or name in skip:
            continue
        nodes = list(model.functions[key].all_nodes())
        if any(knows(node.domain, node.op_type) or node.op_identifier() in wanted for node in nodes):
            if reason := _opset_mismatch(model, model.functions[key]):
                refusals[key] = reason
            else:
                wanted.add(key)
        elif refused := [node.op_identifier() for node in nodes if node.op_identifier() in refusals]:
            refusals[key] = refusals[refused[0]]
    return wanted, refusals


def _opset_mismatch(model: ir.Model, function: ir.Function) -> str | None:
    for domain, version in function.opset_imports.items():
        if (own := model.opset_imports.get(domain, version)) != version:
            return (
                f"the function {function.name!r} has opset {version} of {domain or 'ai.onnx'!r}, "
                f"and the model has {own}"
            )
    return None


def _write_out(model: ir.Model, wanted: Collection[ir.OperatorIdentifier]) -> None:
    functions = model.functions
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
