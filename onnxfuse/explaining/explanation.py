"""What fuses in a model and what does not, as plain data. docs/json.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from onnxfuse import report
from onnxfuse.benching.profile import HEAVY
from onnxfuse.devices import Device
from onnxfuse.explaining.expansion import Expanded, expand
from onnxfuse.explaining.sources import sources
from onnxfuse.format import groups
from onnxfuse.format.body import Input
from onnxfuse.kernels import backend
from onnxfuse.modelfile.read import Source
from onnxfuse.modelfile.write import skeleton_of
from onnxfuse.rewriters.facts import Facts
from onnxfuse.rewriters.fuse import Choices, fuse
from onnxfuse.rewriters.graphs import is_op, operands
from onnxfuse.rewriters.profit import _bytes_moved
from onnxfuse.rewriters.shapes import infer

DOMAIN = f"{groups.DOMAIN_PREFIX}explained"
COMPUTE_BOUND = "arithmetic limits it, not memory, so onnxruntime keeps it"
LEFT_EARLIER = "it could fuse, but the options that this model was fused with left it"


def explain(source: Source, choices: Choices, shown: str | None) -> dict[str, Any]:
    """Uses up the source's model. `shown` names a group whose source code is wanted."""
    model, before = source.model, skeleton_of(source)
    is_fused = bool(groups.calls(before))
    refusals = {} if is_fused else fuse(model, DOMAIN, backend, choices)
    after = skeleton_of(source)
    outside = [
        node for node in model.graph.all_nodes() if not (groups.is_group(node) or is_op(node, "Constant"))
    ]
    bodies = {body.name: body for body in groups.stored(after)[1]}
    expanded = expand(model, bodies)
    facts = infer(model, choices.samples)
    described = [
        _group(node, expanded[node.name], facts, choices.device)
        for node in groups.calls(after)
        if node.name in expanded
    ]
    inputs = {value.name: list(facts[value].typical) for value in model.graph.inputs if value in facts}
    if is_fused:
        # The file holds no reasons, so the rewriters are asked again.
        before = skeleton_of(source)
        refusals = fuse(model, DOMAIN, backend, choices, lambda bodies: dict.fromkeys(bodies, LEFT_EARLIER))
    reasons = {node: refusals.get(node, LEFT_EARLIER) for node in outside}
    left = report.left(reasons | {node: COMPUTE_BOUND for node in outside if HEAVY.search(node.op_type)})
    return {
        "device": choices.device.value,
        "inputs": inputs,
        "ops_before": report.count(before),
        "ops_after": report.count(after),
        "groups": described,
        "left": [entry for entry in left if not _is_respelt(entry)],
        "respelt": list(filter(_is_respelt, left)),
        "source": None if shown is None else sources(shown, described, bodies),
    }


def _is_respelt(entry: Mapping[str, str]) -> bool:
    return entry["reason"].startswith("respelt")


def _group(node: onnx.NodeProto, group: Expanded, facts: Facts, device: Device) -> dict[str, Any]:
    body = group.body
    ids = [f"x{k}" for k in range(len(body.inputs))] + list(map(str, body.constants))
    ids += [
        f"y{body.outputs.index(k)}" if k in body.outputs else f"v{k}"
        for k in range(len(ids), len(group.values))
    ]

    def tensor(number: int) -> dict[str, Any]:
        fact = facts.get(group.values[number])
        return {
            "id": ids[number],
            "type": fact and fact.dtype.name.lower(),
            "shape": fact and list(fact.typical),
        }

    steps = [
        {
            "node": name,
            "op": step.op_type,
            "operands": [ids[k] for k in step.operands if k is not None],
            "results": [tensor(k) for k in step.results if k is not None],
        }
        for name, step in zip(groups.node_names(node), body.steps, strict=True)
    ]
    before, after = _traffic(group, facts, device)
    return {
        "name": node.name,
        "kernel": node.op_type,
        "inputs": [{"name": name, **tensor(k)} for k, name in enumerate(node.input)],
        "outputs": [{"name": name, **tensor(k)} for k, name in zip(body.outputs, node.output, strict=True)],
        "steps": steps,
        "bytes_before": before,
        "bytes_after": after,
    }


def _traffic(group: Expanded, facts: Facts, device: Device) -> tuple[int, int]:
    """The bytes that the nodes read and write, and that the kernel does, at this group's own sizes."""
    working = [
        n for n in group.nodes if not is_op(n, "Shape", "Size") and all(v in facts for v in operands(n))
    ]
    inputs = tuple(
        _sized(kind, value, facts) for kind, value in zip(group.body.inputs, group.values, strict=False)
    )
    estimate = backend.estimate(replace(group.body, inputs=inputs), device)
    return round(sum(_bytes_moved(node, facts) for node in working)), round(estimate.bytes)


def _sized(kind: Input, value: ir.Value, facts: Facts) -> Input:
    if value not in facts:
        return kind
    return replace(kind, typical=facts[value].typical if kind.fixed is None else facts[value].items)
