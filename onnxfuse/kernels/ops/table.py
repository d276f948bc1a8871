"""The op table: each ONNX op is one function, of its operands' elements or else of whole tensors."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from onnx_ir import DataType

from onnxfuse.errors import Unsupported
from onnxfuse.kernels.ir import Value

MICROSOFT = "com.microsoft"
# A later version of an op may mean something else, so the table does not guess at it.
NEWEST = {"": 29, MICROSOFT: 1}


class Role(enum.Enum):
    """How an operand lines up with the result, and what the op's function gets for it."""

    BROADCAST = enum.auto()  # NumPy's rule; a Value
    TYPED = enum.auto()  # the same, but a Typed, and rounded if it is a half
    PER_CHANNEL = enum.auto()  # its first axis is the result's second
    SCALAR = enum.auto()  # one element, which does not shape the result
    TYPE_ONLY = enum.auto()  # a DataType
    TENSOR = enum.auto()  # a Tensor, for an op that is not elementwise
    HOST = enum.auto()  # a Tensor whose items the host knows, such as a shape
    FIXED = enum.auto()  # a list of numbers, known when the kernel is built


class Typed(NamedTuple):
    """A value with its ONNX type, which is not the value's own for halves."""

    value: Value
    dtype: DataType


@dataclass(frozen=True)
class Op:
    """`formula` takes the inputs by position, None for one left out, and the attributes by name."""

    formula: Callable[..., Any]
    roles: tuple[Role, ...]
    usual: Role

    def role(self, position: int) -> Role:
        return self.roles[position] if position < len(self.roles) else self.usual


TABLE: dict[tuple[str, str], dict[int, Op]] = defaultdict(dict)


def op[Formula: Callable[..., Any]](
    name: str, *roles: Role, since: int = 1, domain: str = "", usual: Role = Role.BROADCAST
) -> Callable[[Formula], Formula]:
    """Define an op, from version `since` until its next definition.

    `usual` is the role of further operands.
    """

    def register(formula: Formula) -> Formula:
        TABLE[domain, name][since] = Op(formula, roles, usual)
        return formula

    return register


# If such an op's function has a parameter `outputs`, it is told how many the node has.
tensor_op = partial(op, usual=Role.TENSOR)


def knows(domain: str, op_type: str) -> bool:
    return (domain, op_type) in TABLE


def lookup(domain: str, op_type: str, version: int) -> Op:
    if not knows(domain, op_type):
        raise Unsupported("not an op that onnxfuse knows")
    versions = TABLE[domain, op_type]
    if not min(versions) <= version <= NEWEST[domain]:
        raise Unsupported(f"version {version} of this op is not supported")
    return versions[max(since for since in versions if since <= version)]
