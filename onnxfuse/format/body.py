"""A group's body: its nodes with names and order taken out, and all else that its kernel assumes."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfuse.errors import Unsupported

type Array = NDArray[Any]

PREFIX = "FusionGroup_"

# A larger group is slow to compile, and the C runtime keeps inputs and sizes in fixed arrays.
MAX_NODES = 64
MAX_INPUTS = 32
MAX_RANK = 12
# Shape arithmetic costs a kernel next to nothing, and is not counted among its nodes.
MAX_STEPS = 256
# The most elements of a tensor that the host computes with: a Pad's operand at the highest rank, and some.
MAX_ITEMS = 32


@dataclass(frozen=True)
class Input:
    """An input's type and rank. `unit` marks the axes expected to have size 1: a hint, never relied on.

    An input with a `fixed` shape is read by the host, as a Reshape's second is. `typical` has likely figures
    for the elements of such an input, and for the sizes of any other. It is a hint too, and not part of the
    hash.
    """

    dtype: ir.DataType
    unit: tuple[bool, ...]
    fixed: tuple[int, ...] | None = None
    typical: tuple[int, ...] = ()

    @classmethod
    def on_host(cls, dtype: ir.DataType, shape: Sequence[int], typical: Sequence[int] = ()) -> Input:
        return cls(dtype, tuple(size == 1 for size in shape), tuple(shape), tuple(typical))

    @property
    def rank(self) -> int:
        return len(self.unit)

    def __str__(self) -> str:
        if self.fixed is not None:
            return f"{self.dtype.name.lower()}({','.join(map(str, self.fixed))})"
        return f"{self.dtype.name.lower()}[{','.join('1' if unit else '?' for unit in self.unit)}]"

    @classmethod
    def parse(cls, text: str, typical: Sequence[int]) -> Input:
        name, *axes = re.findall(r"\w+|\?", text)
        dtype, figures = ir.DataType[name.upper()], tuple(map(int, typical))
        if text.endswith(")"):
            return cls.on_host(dtype, list(map(int, axes)), figures)
        return cls(dtype, tuple(axis == "1" for axis in axes), None, figures)


@dataclass(frozen=True)
class Constant:
    """A constant that is embedded in the kernel: one number, or a few that the host reads.

    Its bytes tell -0.0 from 0.0.
    """

    dtype: ir.DataType
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, tensor: ir.TensorProtocol) -> Constant:
        return cls(tensor.dtype, tuple(tensor.shape.numpy()), tensor.tobytes())

    def numpy(self) -> Array:
        return np.frombuffer(self.data, self.dtype.numpy()).reshape(self.shape)

    def tensor(self) -> ir.TensorProtocol:
        return ir.tensor(self.numpy(), dtype=self.dtype)

    def __str__(self) -> str:
        return str(self.numpy().tolist() if self.shape else self.numpy()[()])


type Attribute = int | float | str | tuple[int, ...] | tuple[float, ...] | Constant


@dataclass(frozen=True)
class Step:
    """One node.

    Its operands are numbers: a body counts its inputs, its constants, then each step's results.
    """

    domain: str
    op_type: str
    version: int
    attributes: tuple[tuple[str, Attribute], ...]
    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Body:
    """All that a kernel is generated from. Bodies with equal names are equal."""

    inputs: tuple[Input, ...]
    constants: tuple[Constant, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @cached_property
    def name(self) -> str:
        """The op type. Fused models store it, so a change to this hash is a change of format."""
        facts = [
            [str(operand) for operand in self.inputs],
            self.constants,
            [[s.domain, s.op_type, s.version, s.attributes, s.operands, s.results] for s in self.steps],
            self.outputs,
        ]
        return PREFIX + hashlib.sha256(json.dumps(facts, default=_spelt).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)


def _spelt(constant: Constant) -> list[Any]:
    return [constant.dtype.value, constant.shape, constant.data.hex()]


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
    describe: Callable[[ir.Value], Input | Constant],
) -> Extract:
    """Number `nodes` by a depth-first walk from `outputs`, which neither names nor node order can alter.

    `describe` is asked about each value that comes from outside `nodes`.
    """
    members = set(nodes)
    outside: dict[ir.Value, Input | Constant] = {}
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
    constants = list(dict.fromkeys(kind for kind in outside.values() if isinstance(kind, Constant)))
    numbers = {value: number for number, value in enumerate(inputs)}
    numbers |= {v: len(inputs) + constants.index(k) for v, k in outside.items() if isinstance(k, Constant)}
    results = [value for node in ordered for value in node.outputs if value.name]
    numbers |= {value: number for number, value in enumerate(results, len(inputs) + len(constants))}

    steps = tuple(_step(node, opsets[node.domain], numbers) for node in ordered)
    body = Body(tuple(inputs.values()), tuple(constants), steps, tuple(numbers[value] for value in outputs))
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
    return Step(
        node.domain,
        node.op_type,
        schema.since_version if schema else opset,
        tuple(sorted(attributes.items())),
        _numbered(node.inputs, numbers),
        _numbered(node.outputs, numbers),
    )


def _numbered(values: Sequence[ir.Value | None], numbers: Mapping[ir.Value, int]) -> tuple[int | None, ...]:
    """None stands for an optional value that is left out."""
    listed = [numbers[value] if value is not None and value.name else None for value in values]
    while listed and listed[-1] is None:
        listed.pop()
    return tuple(listed)


def _attributes(node: ir.Node, schema: onnx.defs.OpSchema | None) -> Iterator[ir.Attr]:
    # Defaults are written out: onnxruntime does not fill them in on every node that it inlines.
    for name, declared in schema.attributes.items() if schema else ():
        if declared.default_value.type and name not in node.attributes:
            yield ir.serde.deserialize_attribute(declared.default_value)
    yield from node.attributes.values()


def _plain(attribute: ir.Attr) -> Attribute:
    if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().size == 1:
        return Constant.of(attribute.as_tensor())
    if attribute.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS):
        return tuple(attribute.value)
    if not isinstance(attribute.value, int | float | str):
        raise Unsupported(f"attribute {attribute.name!r} is not of a type that a kernel takes")
    return attribute.value


def as_attributes(step: Step) -> list[ir.Attr]:
    return [
        ir.AttrInt64s(name, ())
        if value == ()
        else ir.convenience.convert_attribute(name, value.tensor() if isinstance(value, Constant) else value)
        for name, value in step.attributes
    ]
