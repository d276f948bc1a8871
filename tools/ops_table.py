"""Writes docs/ops.md from the op table: python -m tools.ops_table"""

import textwrap
from pathlib import Path

import onnx

from onnxfuse.format.body import schema_of
from onnxfuse.kernels.ops.table import NEWEST, TABLE, Role

OLDEST_OPSET = 7
INTRODUCTION = f"""\
# Supported ops

These {{count}} ops can be part of a kernel, on the CPU and on CUDA, up to opset {NEWEST[""]}. Any other node
stays in the graph, and onnxruntime runs it. `python -m tools.ops_table` writes this page from the op table.

A supported node may still stay out of a group: where onnxruntime does it better, where a group would save
nothing, or past a [limit](usage.md#limits). Dropout and BatchNormalization fuse only in inference mode, and
Resize and Upsample only as nearest-neighbour repeats by whole scales. `onnxfuse explain` gives the reason for
each node. To add an op, see [Extending](extending.md).

A number is the first opset in which an op is supported, if that is later than {OLDEST_OPSET}.

## Elementwise

{{elementwise}}

## Reductions, norms, movement and shapes

A constant operand must be known when the model is optimised. A shape operand may be computed from sizes, or
be an input of known length.

| op | from opset | constant operands | shape operands |
| --- | --- | --- | --- |
{{rows}}

## onnxruntime's own ops

{{own}}
"""


def first_opset(name):
    """None for an op that ONNX does not define."""
    versions = {opset: schema_of("", name, opset) for opset in range(OLDEST_OPSET, NEWEST[""] + 1)}
    since = min(TABLE["", name])
    return next(
        (opset for opset, schema in versions.items() if schema and schema.since_version >= since), None
    )


def newest(name):
    return TABLE["", name][max(TABLE["", name])]


def operands(name, role):
    inputs = onnx.defs.get_schema(name).inputs
    return ", ".join(f"`{operand.name}`" for k, operand in enumerate(inputs) if newest(name).role(k) is role)


def page():
    standard = {name: opset for domain, name in sorted(TABLE) if not domain and (opset := first_opset(name))}
    later = {name: opset for name, opset in standard.items() if opset > OLDEST_OPSET}
    on_tensors = [name for name in standard if newest(name).usual is Role.TENSOR]
    elementwise = [f"{n} ({later[n]})" if n in later else n for n in standard if n not in on_tensors]
    rows = [
        f"| {name} | {later.get(name, '')} | {operands(name, Role.FIXED)} | {operands(name, Role.HOST)} |"
        for name in on_tensors
    ]
    own = [".".join(filter(None, key)) for key in sorted(TABLE) if key[0] or key[1] not in standard]
    return INTRODUCTION.format(
        count=len(TABLE), elementwise=listed(elementwise), rows="\n".join(rows), own=listed(own)
    )


def listed(names):
    return textwrap.fill(", ".join(names) + ".", 110)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "ops.md").write_text(page())
