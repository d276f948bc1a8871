"""Seeded random graphs over the elementwise ops, with types mixed and shapes that broadcast.

A graph is built for one set of sizes. Its inputs declare them as free, each named after its figure.
"""

import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxfuse.kernels.dtypes import SUPPORTED
from onnxfuse.kernels.ops.table import NEWEST, TABLE, Role

OPSET = min(NEWEST[""], onnx.defs.onnx_opset_version())
TYPES = sorted(int(dtype) for dtype in SUPPORTED)
# These take operands or attributes that cannot be picked at random; tests of their own cover them.
SPECIAL = {"BatchNormalization", "Dropout", "BitCast"}
OPS = sorted(
    name
    for (domain, name), versions in TABLE.items()
    if not domain
    and name not in SPECIAL
    and onnx.defs.has(name)
    and versions[max(versions)].usual is Role.BROADCAST
)
COMMON = ["Add", "Sub", "Mul", "Div", "Where", "Cast", "Max", "Less"]


class Tensor(NamedTuple):
    name: str
    dtype: int
    shape: tuple


def allowed_types(schema, parameter):
    names = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}.get(
        parameter, [parameter]
    )
    return [dtype for dtype in TYPES if f"tensor({TensorProto.DataType.Name(dtype).lower()})" in names]


class Builder:
    def __init__(self, seed, types=TYPES, opset=OPSET):
        self.random, self.types, self.opset = random.Random(seed), types, opset
        self.dims = (5, 6, 3, 40)[4 - (self.random.randint(0, 4) or self.random.randint(0, 2)) :]
        self.inputs, self.results, self.nodes = [], [], []

    def new_input(self, dtype):
        dims = self.dims[self.random.choice([0, 0, self.random.randint(0, len(self.dims))]) :]
        return self.input(dtype, [1 if self.random.random() < 0.25 else dim for dim in dims])

    def input(self, dtype, shape):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", dtype, tuple(shape)))
        return self.inputs[-1]

    def scalar(self, dtype):
        number = self.random.choice([1, 2, 3, 7, 0.5, -1, -2.5, 0.1])
        with np.errstate(all="ignore"):
            array = np.array(number).astype(helper.tensor_dtype_to_np_dtype(dtype))
        return self.node("Constant", [], dtype, value=onnx.numpy_helper.from_array(array or array + True))

    def node(self, op_type, operands, dtype, shape=None, **attributes):
        if shape is None:
            shaping = operands[:1] if op_type in ("Clip", "CastLike") else operands
            shape = np.broadcast_shapes(*(x.shape for x in shaping))
        result = Tensor(f"v{len(self.nodes)}", dtype, tuple(map(int, shape)))
        names = [x.name if x else "" for x in operands]
        self.nodes.append(helper.make_node(op_type, names, [result.name], **attributes))
        if operands:
            self.results.append(result)
        return result

    def fits(self, x):
        return all(
            size in (1, dim) for size, dim in zip(x.shape[::-1], self.dims[::-1], strict=False)
        ) and len(x.shape) <= len(self.dims)

    def operand(self, types, first):
        """Mostly a recent value, cast if need be."""
        types = [dtype for dtype in types if dtype in self.types] or types
        results = list(filter(self.fits, self.results))
        pool = [x for x in [*filter(self.fits, self.inputs), *results] if x.dtype in types]
        dtype = (
            TensorProto.FLOAT
            if TensorProto.FLOAT in types and self.random.random() < 0.5
            else self.random.choice(types)
        )
        chance = self.random.random()
        if chance < 0.2 and not first:
            return self.scalar(dtype)
        if chance < 0.7 and pool:
            return self.random.choice(pool[-4:])
        if chance < 0.8 and results:
            return self.node("Cast", [self.random.choice(results)], dtype, to=dtype)
        return self.new_input(dtype)

    def grow(self, op_type, first_type=None):
        schema = onnx.defs.get_schema(op_type, self.opset)
        formals = list(schema.inputs)
        if formals[0].option == formals[0].option.Variadic:
            formals *= self.random.randint(1, 3)
        bound, operands = {}, []
        if first_type:
            bound[formals[op_type == "Where"].type_str] = first_type
        for formal in formals:
            types = (
                [bound[formal.type_str]]
                if formal.type_str in bound
                else allowed_types(schema, formal.type_str)
            )
            optional = formal.option == formal.option.Optional
            operands.append(self.scalar(types[0]) if optional else self.operand(types, not operands))
            bound[formal.type_str] = operands[-1].dtype
        result = schema.outputs[0].type_str
        dtype = bound.get(result) or self.random.choice(
            [t for t in allowed_types(schema, result) if t in self.types]
        )
        attributes = {name: self.attribute(name, dtype) for name in schema.attributes}
        self.node(op_type, operands, dtype, **{name: v for name, v in attributes.items() if v is not None})

    def attribute(self, name, dtype):
        choices = {
            "to": [dtype],
            "direction": ["LEFT", "RIGHT"],
            "approximate": ["none", "tanh"],
            **{flag: [0, 1] for flag in ("fmod", "detect_negative", "detect_positive")},
            **{number: [None, 0.3, 1.5] for number in ("alpha", "beta", "gamma", "bias", "lambd")},
        }
        return self.random.choice(choices.get(name, [None]))

    def model(self):
        used = {name for node in self.nodes for name in node.input}
        outputs = [x for x in self.results if x.name not in used or self.random.random() < 0.15]
        inputs = [declared(x, [size if size == 1 else f"N{size}" for size in x.shape]) for x in self.inputs]
        graph = helper.make_graph(
            self.nodes, "random", inputs, [declared(x, [None] * len(x.shape)) for x in outputs]
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=11)


def declared(x, shape):
    return helper.make_tensor_value_info(x.name, x.dtype, shape)


def random_graph(seed):
    builder = Builder(seed)
    for _ in range(builder.random.randint(1, 9)):
        builder.grow(builder.random.choice(builder.random.choice([OPS, COMMON])))
    return builder.model()


def each_op_of(dtype, size=16):
    """Models that between them apply every op that takes this type to fresh inputs of it."""
    takes = []
    for op_type in OPS:
        schema = onnx.defs.get_schema(op_type, OPSET)
        if dtype in allowed_types(schema, schema.inputs[op_type == "Where"].type_str):
            takes.append(op_type)
    for start in range(0, len(takes), size):
        builder = Builder(start)
        builder.dims = (6, 40)
        builder.operand = lambda types, first, builder=builder: _fresh(
            builder, dtype if dtype in types else types[0], first
        )
        for op_type in takes[start : start + size]:
            builder.grow(op_type, dtype)
        yield builder.model()


def _fresh(builder, dtype, first):
    tensor = Tensor(f"x{dtype}_{first:d}", dtype, builder.dims)
    if tensor not in builder.inputs:
        builder.inputs.append(tensor)
    return tensor
