"""What an optimisation did, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxfuse.devices import Device
from onnxfuse.format import groups
from onnxfuse.format.body import Body
from onnxfuse.format.protos import graphs


def summarise(
    before: onnx.ModelProto,
    after: onnx.ModelProto,
    refusals: Mapping[ir.Node, str],
    verdicts: Mapping[Body, bool | None],
    files: Sequence[Path],
    device: Device,
) -> dict[str, Any]:
    outcomes = {True: "passed", False: "not compared", None: "skipped"}
    return {
        "files": [str(path) for path in files],
        "device": device.value,
        "ops_before": count(before),
        "ops_after": count(after),
        "kernels": {
            body.name: {
                "ops": [step.op_type for step in body.steps],
                "check": outcomes[verdict],
            }
            for body, verdict in verdicts.items()
        },
        "groups": [
            {"name": node.name, "kernel": node.op_type, "nodes": groups.node_names(node)}
            for node in groups.calls(after)
        ],
        "left": left(refusals),
    }


def left(refusals: Mapping[ir.Node, str]) -> list[dict[str, str]]:
    return [{"node": groups.label(node), "op": node.op_type, "reason": why} for node, why in refusals.items()]


def count(model: onnx.ModelProto) -> dict[str, int]:
    """The nodes of the model's graphs by op. Constants are data, not work."""
    nodes = (node for graph in graphs(model) for node in graph.node)
    counts = Counter("FusionGroup" if groups.is_group(node) else node.op_type for node in nodes)
    del counts["Constant"]
    return dict(counts.most_common())
