"""A group's body: its nodes with names and order taken out, and all else that its kernel assumes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfuse.errors import Unsupported

Array = NDArray[Any]
Attribute = int | float | str

PREFIX = "FusionGroup_"

# The C runtime keeps one bit for each node, load and store in a 64-bit word, and sizes in fixed arrays.
MAX_NODES = 64
MAX_INPUTS = 32
MAX_RANK = 12


@dataclass(frozen=True)
class Input:
    """An input's type and rank. `unit` marks the axes expected to have size 1: a hint, never relied on."""

    dtype: ir.DataType
    unit: tuple[bool, ...]

    @property
    def rank(self) -> int:
        return len(self.unit)

    def __str__(self) -> str:
        return f"{self.dtype.name.lower()}[{','.join('1' if unit else '?' for unit in self.unit)}]"

    @classmethod
    def parse(cls, text: str) -> Input:
        dtype, axes = text.removesuffix("]").split("[")
        return cls(ir.DataType[dtype.upper()], tuple(axis == "1" for axis in axes.split(",") if axis))


@dataclass(frozen=True)
class Scalar:
    """A one-element constant, embedded in the kernel. Its bytes tell -0.0 from 0.0."""

    dtype: ir.DataType
    rank: int
    data: bytes

    @classmethod
    def of(cls, tensor: ir.TensorProtocol) -> Scalar:
        return cls(tensor.dtype, len(tensor.shape), tensor.tobytes())

    def numpy(self) -> Array:
        return np.frombuffer(self.data, self.dtype.numpy()).reshape([1] * self.rank)


@dataclass(frozen=True)
class Step:
    """One node. Its operands are numbers: a body counts its inputs, its scalars, then each step's results."""

    domain: str
    op_type: str
    version: int
    attributes: tuple[tuple[str, Attribute], ...]
    operands: tuple[int | None, ...]
    results: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Body:
    """All that a kernel is generated from. Bodies with equal names are equal."""

    inputs: tuple[Input, ...]
    scalars: tuple[Scalar, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @cached_property
    def name(self) -> str:
        """The op type. Fused models store it, so a change to this hash is a change of format."""
        facts = [
            [str(operand) for operand in self.inputs],
            [[scalar.dtype.value, scalar.rank, scalar.data.hex()] for scalar in self.scalars],
            [[s.domain, s.op_type, s.version, s.attributes, s.operands, s.results] for s in self.steps],
            self.outputs,
        ]
        return PREFIX + hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Extract:
    """A body, with the graph's values and nodes that its inputs and steps stand for."""

    body: Body
    inputs: list[ir.Value]
    nodes: list[ir.Node]


def extract(
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    opsets: Mapping[str, int],
    describe: Callable[[ir.Value], Input | Scalar],
) -> Extract:
    """Number `nodes` by a depth-first walk from `outputs`, which neither names nor node order can alter.

    `describe` is asked about each value that comes from outside `nodes`.
    """
    members = set(nodes)
    outside: dict[ir.Value, Input | Scalar] = {}
    ordered: dict[ir.Node, None] = {}

    def visit(value: ir.Value) -> None:
        node = value.producer()
        if node is None or node not in members:
            if value not in outside:
                outside[value] = describe(value)
        elif node not in ordered:
            for operand in filter(None, node.inputs):
                visit(operand)
            ordered[node] = None

    for output in outputs:
        visit(output)

    inputs = {value: kind for value, kind in outside.items() if isinstance(kind, Input)}
    scalars = list(dict.fromkeys(kind for kind in outside.values() if isinstance(kind, Scalar)))
    numbers = {value: number for number, value in enumerate(inputs)}
    numbers |= {v: len(inputs) + scalars.index(k) for v, k in outside.items() if isinstance(k, Scalar)}
    results = [value for node in ordered for value in node.outputs if value.name]
    numbers |= {value: number for number, value in enumerate(results, len(inputs) + len(scalars))}

    steps = tuple(_step(node, opsets[node.domain], numbers) for node in ordered)
    body = Body(tuple(inputs.values()), tuple(scalars), steps, tuple(numbers[value] for value in outputs))
    return Extract(body, list(inputs), list(ordered))


@cache
def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """ONNX's definition of an op at an opset, if it has one."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def _step(node: ir.Node, opset: int, numbers: Mapping[ir.Value, int]) -> Step:
    schema = schema_of(node.domain, node.op_type, opset)
    attributes = {attribute.name: _plain(attribute) for attribute in _attributes(node, schema)}
    operands = [None if value is None else numbers[value] for value in node.inputs]
    while operands and operands[-1] is None:
        operands.pop()
    return Step(
        node.domain,
        node.op_type,
        schema.since_version if schema else opset,
        tuple(sorted(attributes.items())),
        tuple(operands),
        tuple(numbers[value] for value in node.outputs if value.name),
    )


def _attributes(node: ir.Node, schema: onnx.defs.OpSchema | None) -> Iterator[ir.Attr]:
    # Defaults are written out: onnxruntime does not fill them in on every node that it inlines.
    for name, declared in schema.attributes.items() if schema else ():
        if declared.default_value.type and name not in node.attributes:
            yield ir.serde.deserialize_attribute(declared.default_value)
    yield from node.attributes.values()


def _plain(attribute: ir.Attr) -> Attribute:
    if not isinstance(attribute.value, Attribute):
        raise Unsupported(f"attribute {attribute.name!r} is not a number or a string")
    return attribute.value
