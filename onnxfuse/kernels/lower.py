"""A body's ONNX steps as a graph of tensors, with the checks that their sizes need."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from onnxfuse.errors import Unsupported, confined
from onnxfuse.format.body import MAX_INPUTS, MAX_STEPS, Body, Constant, Input, Step
from onnxfuse.kernels import ops
from onnxfuse.kernels.dtypes import I64, SUPPORTED, in_memory
from onnxfuse.kernels.functions.casts import decode, rounded
from onnxfuse.kernels.ir import Buffer, Value, make
from onnxfuse.kernels.ops.movement import embedded
from onnxfuse.kernels.ops.table import Op, Role, Typed
from onnxfuse.kernels.sizes import equal, whole
from onnxfuse.kernels.tensors import Check, Graph, Tensor, each, stand_in

_signature = cache(inspect.signature)


@dataclass(frozen=True)
class Lowered:
    """`tensors` are all that were made, each after its operands."""

    inputs: tuple[Buffer, ...]
    tensors: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    checks: tuple[Check, ...]


@confined()
def lower(body: Body, assumed: Mapping[Value, int] | None = None) -> Lowered:
    """Raises Unsupported, with the reason, if the body cannot be a kernel.

    `assumed` has figures for any of the inputs' sizes that are to be compiled in.
    """
    if len(body.steps) > MAX_STEPS or len(body.inputs) > MAX_INPUTS:
        raise Unsupported(f"a kernel holds at most {MAX_STEPS} nodes and {MAX_INPUTS} inputs")
    given: list[Input | Constant] = [*body.inputs, *body.constants]
    for kind in given:
        if kind.dtype not in SUPPORTED:
            raise Unsupported(f"type {kind.dtype.name.lower()} is not supported")
    graph = Graph()

    def size(number: int, axis: int) -> Value:
        variable = make("size", I64, (), (number, axis))
        return whole(assumed[variable]) if assumed and variable in assumed else variable

    inputs = tuple(
        Buffer(f"x{number}", kind.dtype, tuple(size(number, k) for k in range(kind.rank)))
        for number, kind in enumerate(body.inputs)
    )
    values = [_input(graph, body, number, buffer) for number, buffer in enumerate(inputs)]
    values += [embedded(graph, constant) for constant in body.constants]
    for graph.step, step in enumerate(body.steps):
        results = _apply(step, [None if operand is None else values[operand] for operand in step.operands])
        if len(results) < len(step.results):
            raise Unsupported("it has outputs that are only defined in training")
        values += [
            tensor for tensor, number in zip(results, step.results, strict=False) if number is not None
        ]
    return Lowered(inputs, tuple(graph.tensors), tuple(values[k] for k in body.outputs), tuple(graph.checks))


def first_reader(body: Body, number: int) -> int:
    return next(k for k, step in enumerate(body.steps) if number in step.operands)


def _input(graph: Graph, body: Body, number: int, buffer: Buffer) -> Tensor:
    fixed = body.inputs[number].fixed
    if fixed is None:
        return graph.add("input", buffer.dtype, buffer.shape, attr=buffer)
    graph.step = first_reader(body, number)
    for size, wanted in zip(buffer.shape, fixed, strict=True):
        graph.require(
            equal(size, wanted), "an input has size {}, but the model implies {}", size, whole(wanted)
        )
    stored = [
        make("item", in_memory(buffer.dtype), (), (number, k)) for k in range(np.prod(fixed, dtype=int))
    ]
    return graph.known(
        np.reshape(np.array([decode(v, buffer.dtype) for v in stored], object), fixed), buffer.dtype
    )


def _apply(step: Step, operands: Sequence[Tensor | None]) -> list[Tensor]:
    op = ops.lookup(step.domain, step.op_type, step.version)
    attributes: dict[str, Any] = dict(step.attributes)
    if "outputs" in _signature(op.formula).parameters:
        attributes["outputs"] = len(step.results)
    try:
        _signature(op.formula).bind(*operands, **attributes)
    except TypeError as error:
        raise Unsupported(f"its inputs or attributes are not as expected ({error})") from None
    if op.usual is Role.BROADCAST:
        return _elementwise(op, operands, attributes, len(step.results))
    arguments = [_fixed(x) if x and op.role(k) is Role.FIXED else x for k, x in enumerate(operands)]
    results = op.formula(*arguments, **attributes)
    return results if isinstance(results, list) else [results]


def _fixed(operand: Tensor) -> list[Any]:
    if operand.op != "known" or any(item.op != "const" for item in operand.items):
        raise Unsupported("its axes or scales are not constants")
    return [item.number.item() for item in operand.items]


def _elementwise(op: Op, operands: Sequence[Tensor | None], attributes: Any, wanted: int) -> list[Tensor]:
    used: dict[int, Tensor] = {}
    for position, operand in enumerate(operands):
        if operand and op.role(position) is Role.PER_CHANNEL:
            used[position] = operand.per_channel(used[0].rank)
        elif operand and op.role(position) is not Role.TYPE_ONLY:
            used[position] = operand.scalar() if op.role(position) is Role.SCALAR else operand

    def results(*elements: Value) -> list[Value | Typed]:
        arguments: list[Any] = [operand and operand.dtype for operand in operands]
        for (position, x), element in zip(used.items(), elements, strict=True):
            is_typed = op.role(position) is Role.TYPED
            arguments[position] = Typed(rounded(element, x.dtype), x.dtype) if is_typed else element
        returned = op.formula(*arguments, **attributes)
        return returned if isinstance(returned, list) else [returned]

    def result(number: int, *elements: Value) -> Value:
        value = results(*elements)[number]
        return value.value if isinstance(value, Typed) else value

    trials = results(*map(stand_in, used.values(), used))[:wanted]
    return [
        each(partial(result, k), *used.values(), dtype=trial.dtype if isinstance(trial, Typed) else None)
        for k, trial in enumerate(trials)
    ]
