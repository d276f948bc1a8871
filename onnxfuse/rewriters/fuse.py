"""The rewriters in order: from a plain model to one with groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.devices import Device
from onnxfuse.format.body import Body
from onnxfuse.format.groups import is_group
from onnxfuse.rewriters.choosing import Choices, Chooser
from onnxfuse.rewriters.denormals import Reader, flush
from onnxfuse.rewriters.inlining import inline
from onnxfuse.rewriters.legality import Backend, Legality
from onnxfuse.rewriters.outline import Group, outline
from onnxfuse.rewriters.respelling import respell
from onnxfuse.rewriters.shapes import infer
from onnxfuse.rewriters.tidy import remove_unused, tidy

# Given the bodies of the groups, it returns those that cannot be built, each with the reason.
type Vetter = Callable[[Sequence[Body]], Mapping[Body, str]]


def fuse(
    model: ir.Model,
    read: Reader,
    domain: str,
    backend: Backend,
    choices: Choices,
    vet: Vetter = lambda bodies: {},
) -> dict[ir.Node, str]:
    """Rewrites the model in place. Returns the nodes that stay out of groups, each with the reason."""
    # A function is written out at all its calls or at none, so one skipped call keeps them all.
    skipped = {*choices.skip, *(node.op_type for node in model.graph.all_nodes() if choices.skips(node))}
    not_inlined = inline(model, backend.knows, skipped)
    facts = infer(model, choices.samples)
    tidy(model, facts)
    may_respell = choices.device is Device.CPU and not choices.fuse_all
    respelt = respell(model, facts, choices.skips) | flush(model, read, choices.skips) if may_respell else {}
    remove_unused(model, ())
    legality, folded = Legality(facts, model.opset_imports, backend), set[ir.Value]()
    choosers = [Chooser(graph, legality, choices, folded) for graph in model.graphs()]
    groups = _with_shared_bodies([group for chooser in choosers for group in chooser.groups()])
    refusals = {node: reason for chooser in choosers for node, reason in chooser.refusals.items()} | respelt
    for node in model.graph.all_nodes():
        if node.op_identifier() in not_inlined and not choices.skips(node):
            refusals[node] = not_inlined[node.op_identifier()]
    failures = vet(list(dict.fromkeys(group.extract.body for group in groups)))
    for extract in (group.extract for group in groups if group.extract.body in failures):
        refusals.update(dict.fromkeys(extract.nodes, failures[extract.body]))
    outline(model, [group for group in groups if group.extract.body not in failures], facts, domain)
    return {
        node: refusals.get(node, "onnxruntime has this view for free")
        for node in model.graph.all_nodes()
        if not is_group(node)
    }


def _with_shared_bodies(groups: Sequence[Group]) -> list[Group]:
    """Equal bodies have one kernel, which is planned for the largest of their typical sizes."""
    by_size = sorted(
        groups,
        key=lambda group: sum(math.prod(x.typical) for x in group.extract.body.inputs if x.fixed is None),
    )
    chosen = {group.extract.body.name: group.extract.body for group in by_size}
    return [replace(g, extract=replace(g.extract, body=chosen[g.extract.body.name])) for g in groups]
