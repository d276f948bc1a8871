"""Where a model's time goes, by onnxruntime's profiler."""

from __future__ import annotations

import json
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxfuse.benching.setting import Setting
from onnxfuse.format.body import PREFIX, Array

# What fusion cannot speed up. The names are parts of others, such as FusedConv and MatMulInteger.
HEAVY = re.compile("MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN|STFT|DFT")
# Their time is that of the nodes inside them.
CONTAINERS = ("If", "Loop", "Scan")
# Enough for a median that ignores the first, cold run.
RUNS = 5
# onnxruntime 1.24 writes a node's name into its JSON without escaping it.
_NAME = re.compile(r'(?<="name" :)"(.*?)"(?=,"args")', re.DOTALL)


class Sampled(NamedTuple):
    """A node as onnxruntime ran it. `calls` and `ms` are for one run of the model."""

    name: str
    op: str
    calls: float
    ms: float
    shapes: tuple[tuple[int, ...], ...]


def profile(setting: Setting, model: Path, library: Path | None, feeds: Mapping[str, Array]) -> list[Sampled]:
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
        options = setting.options(library)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = setting.session(model, options)
        for _ in range(RUNS):
            session.run(None, feeds)
        text = Path(session.end_profiling()).read_text("utf-8", "replace")
    events = json.loads(_NAME.sub(lambda name: json.dumps(name[1]), text))
    nodes = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in CONTAINERS:
            nodes[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(event)
    return [_sampled(name, op, own) for (name, op), own in nodes.items()]


def by_op(nodes: Sequence[Sampled]) -> dict[str, dict[str, float]]:
    """The costliest op comes first."""
    ops: dict[str, dict[str, float]] = defaultdict(lambda: {"calls": 0, "ms": 0})
    for node in nodes:
        total = ops["FusionGroup" if node.op.startswith(PREFIX) else node.op]
        total["calls"] += node.calls
        total["ms"] += node.ms
    return dict(sorted(ops.items(), key=lambda item: -item[1]["ms"]))


def heavy_share(nodes: Sequence[Sampled]) -> float:
    return sum(node.ms for node in nodes if HEAVY.search(node.op)) / (sum(node.ms for node in nodes) or 1)


def _sampled(name: str, op: str, events: Sequence[Any]) -> Sampled:
    calls = len(events) / RUNS
    typed = events[-1]["args"].get("input_type_shape", ())
    shapes = tuple(tuple(shape) for tensor in typed for shape in tensor.values())
    return Sampled(name, op, calls, calls * statistics.median(event["dur"] for event in events) / 1e3, shapes)
