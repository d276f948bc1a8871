"""Replaces each group's nodes with one call, and adds its body to the model as a function."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.format import groups as stored
from onnxfuse.format.body import PREFIX, Extract
from onnxfuse.rewriters.facts import Facts
from onnxfuse.rewriters.graphs import operands
from onnxfuse.rewriters.tidy import remove_unused


@dataclass(frozen=True)
class Group:
    """The extract may also hold copies of nodes that others need: shape arithmetic, and views."""

    graph: ir.Graph
    extract: Extract
    outputs: list[ir.Value]


def outline(model: ir.Model, groups: Sequence[Group], facts: Facts, domain: str) -> None:
    if not groups:
        return
    taken = {node.name for node in model.graph.all_nodes()}
    names = (name for number in itertools.count() if (name := f"{PREFIX}{number}") not in taken)
    read = [value for group in groups for node in group.extract.nodes for value in operands(node)]
    # Every call is in place before any use moves, since one group's output may be another's input.
    calls = [stored.call(group.extract, len(group.outputs), domain, next(names)) for group in groups]
    for group, call in zip(groups, calls, strict=True):
        group.graph.insert_after(group.extract.nodes[-1], call)
        for old, new in zip(group.outputs, call.outputs, strict=True):
            _take_over(new, old, facts)
        if call.op_identifier() not in model.functions:
            model.functions[call.op_identifier()] = stored.function(
                group.extract.body, domain, model.opset_imports
            )

    model.opset_imports[domain] = stored.VERSION
    model.ir_version = max(model.ir_version, stored.MIN_IR_VERSION)
    remove_unused(model, read)
    model.graph.sort()


def _take_over(new: ir.Value, old: ir.Value, facts: Facts) -> None:
    """onnxruntime cannot infer a group's outputs, and folds and reuses buffers by what is written here."""
    fact = facts[old]
    new.name, new.doc_string = old.name, old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.meta.update(old.meta)
    new.type = ir.TensorType(fact.dtype)
    new.shape = ir.Shape([size if isinstance(size, int) else size.name for size in fact.proven])
    if old.is_graph_output() and old.type is not None:
        new.type, new.shape = old.type, new.shape if old.shape is None else old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
