"""What fuses in a model and what does not, as plain data. docs/json.md describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir

from onnxfuse import report
from onnxfuse.benching.profile import HEAVY
from onnxfuse.devices import Device
from onnxfuse.explaining.sources import sources
from onnxfuse.format import groups
from onnxfuse.format.body import Body, Input
from onnxfuse.kernels import backend
from onnxfuse.modelfile.read import Source
from onnxfuse.modelfile.write import skeleton_of
from onnxfuse.rewriters.choosing import Choices
from onnxfuse.rewriters.denormals import FLUSHED
from onnxfuse.rewriters.facts import Fact, Facts
from onnxfuse.rewriters.fuse import fuse
from onnxfuse.rewriters.graphs import is_op, operands
from onnxfuse.rewriters.profit import bytes_moved
from onnxfuse.rewriters.shapes import infer
from onnxfuse.unfusing import dissolve

DOMAIN = f"{groups.DOMAIN_PREFIX}explained"
COMPUTE_BOUND = "arithmetic limits it, not memory, so onnxruntime keeps it"
LEFT_EARLIER = "it could fuse, but the options that this model was fused with left it"


def explain(source: Source, choices: Choices, shown: str | None) -> dict[str, Any]:
    """Uses up the source's model. `shown` names a group whose source code is wanted."""
    model, before = source.model, skeleton_of(source)
    is_fused = bool(groups.calls(before))
    rewrite = partial(fuse, model, source.weights.array, DOMAIN, backend, choices)
    refusals = {} if is_fused else rewrite()
    flushed = {node: reason for node, reason in refusals.items() if reason == FLUSHED}
    after = skeleton_of(source)
    outside = [
        node for node in model.graph.all_nodes() if not (groups.is_group(node) or is_op(node, "Constant"))
    ]
    bodies = {body.name: body for body in groups.stored(after)[1]}
    # A fused model has no shapes inside its groups, so they are written out again.
    steps = dissolve(model, list(bodies.values()))
    facts = infer(model, choices.samples)
    described = [
        _group(call, bodies[call.op_type], steps[call.name], facts, choices.device)
        for call in groups.calls(after)
    ]
    inputs = {value.name: list(facts[value].typical) for value in model.graph.inputs if value in facts}
    if is_fused:
        # The file holds no reasons, so the rewriters are asked again.
        before = skeleton_of(source)
        refusals = rewrite(lambda bodies: dict.fromkeys(bodies, LEFT_EARLIER))
    reasons = {node: refusals.get(node, LEFT_EARLIER) for node in outside}
    reasons |= {node: flushed.get(node, COMPUTE_BOUND) for node in outside if HEAVY.search(node.op_type)}
    left = report.left(reasons)
    return {
        "device": choices.device.value,
        "inputs": inputs,
        "ops_before": report.count(before),
        "ops_after": report.count(after),
        "groups": described,
        "left": [entry for entry in left if not _is_respelt(entry)],
        "respelt": list(filter(_is_respelt, left)),
        **({} if shown is None else {"source": sources(shown, described, bodies)}),
    }


def _is_respelt(entry: Mapping[str, str]) -> bool:
    return entry["reason"].startswith("respelt")


def _group(
    call: onnx.NodeProto, body: Body, nodes: Sequence[ir.Node], facts: Facts, device: Device
) -> dict[str, Any]:
    known = {
        number: facts.get(value)
        for step, node in zip(body.steps, nodes, strict=True)
        for number, value in zip(step.operands + step.results, [*node.inputs, *node.outputs], strict=True)
        if number is not None and value is not None
    }
    ids = [f"x{k}" for k in range(len(body.inputs))] + list(map(str, body.constants))
    ids += [
        f"y{body.outputs.index(k)}" if k in body.outputs else f"v{k}" for k in range(len(ids), len(known))
    ]

    def tensor(number: int) -> dict[str, Any]:
        fact = known[number]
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
        for name, step in zip(groups.node_names(call), body.steps, strict=True)
    ]
    moving = [n for n in nodes if not is_op(n, "Shape", "Size") and all(v in facts for v in operands(n))]
    # A kernel is planned for the largest of its groups, and the bytes are to be this one's.
    sized = replace(body, inputs=tuple(_sized(kind, known[k]) for k, kind in enumerate(body.inputs)))
    return {
        "name": call.name,
        "kernel": call.op_type,
        "inputs": [{"name": name, **tensor(k)} for k, name in enumerate(call.input)],
        "outputs": [{"name": name, **tensor(k)} for k, name in zip(body.outputs, call.output, strict=True)],
        "steps": steps,
        "bytes_before": round(sum(bytes_moved(node, facts) for node in moving)),
        "bytes_after": round(backend.estimate(sized, device).bytes),
    }


def _sized(kind: Input, fact: Fact | None) -> Input:
    return kind if fact is None else replace(kind, typical=fact.typical if kind.fixed is None else fact.items)
