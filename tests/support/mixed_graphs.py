"""Seeded random graphs that mix elementwise ops with reductions, movement and shape arithmetic."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.random_graphs import COMMON, OPS, OPSET, TYPES, Builder, Tensor

INT64 = TensorProto.INT64
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
MOST_ELEMENTS, MOST_AXES = 20_000, 5


class Mixer(Builder):
    """Each method named for an op applies it to x, if it can."""

    def ints(self, numbers, dtype=INT64):
        array = np.array(numbers, helper.tensor_dtype_to_np_dtype(dtype))
        return self.node("Constant", [], dtype, array.shape, value=onnx.numpy_helper.from_array(array))

    def hidden(self, op_type, operands, shape, **attributes):
        """A step of shape arithmetic, which nothing else picks up."""
        self.node(op_type, operands, INT64, shape, **attributes)
        return self.results.pop()

    def size(self, x, axis):
        shape = self.hidden("Shape", [x], [len(x.shape)])
        if self.chance():
            return self.hidden("Slice", [shape, self.ints([axis]), self.ints([axis + 1])], [1])
        return self.hidden(
            "Unsqueeze", [self.hidden("Gather", [shape, self.ints(axis)], []), self.ints([0])], [1]
        )

    def listed(self, parts):
        parts = [self.ints([part]) if isinstance(part, int) else part for part in parts]
        return self.hidden("Concat", parts, [len(parts)], axis=0)

    def chance(self):
        return self.random.random() < 0.5

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def spelt(self, x, axis):
        return axis - len(x.shape) * self.chance()

    def real(self, x):
        return x if x.dtype in FLOATS else self.node("Cast", [x], FLOATS[0], to=FLOATS[0])

    def reduce(self, x):
        names = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
        name = self.random.choice(names[: self.random.choice([4, 10])])
        x = self.real(x) if x.dtype == TensorProto.BOOL and name not in ("Max", "Min") else x
        axes = sorted({self.axis(x) for _ in range(self.random.choice([1, 1, 1, 2, 4]))})
        keep = self.random.random() < 0.7
        shape = [1 if k in axes else size for k, size in enumerate(x.shape) if keep or k not in axes]
        if name in ("Max", "Min") and len(axes) == 1 and x.dtype != TensorProto.BOOL and self.chance():
            place = {"axis": self.spelt(x, axes[0]), "select_last_index": self.chance()}
            return self.node(f"Arg{name}", [x], TensorProto.INT64, shape, keepdims=keep, **place)
        y = self.node(
            f"Reduce{name}", [x, self.ints([self.spelt(x, k) for k in axes])], x.dtype, shape, keepdims=keep
        )
        if keep and self.chance() and x.dtype != TensorProto.BOOL:
            self.node(self.random.choice(["Sub", "Mul", "Max"]), [x, y], x.dtype)

    def normalise(self, x):
        x, axis = self.real(x), self.axis(x)
        op = self.random.choice(
            ["Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization", "LpNormalization"]
        )
        weights = {"LayerNormalization": 2, "RMSNormalization": 1}.get(op, 0)
        scales = [self.input(x.dtype, x.shape[axis:]) for _ in range(weights)]
        self.node(op, [x, *scales], x.dtype, x.shape, axis=self.spelt(x, axis))

    def by_channel(self, x):
        if len(x.shape) < 3:
            return
        x, op = self.real(x), self.random.choice(["Instance", "Group", "Average", "Max", "Lp"])
        if op in ("Instance", "Group"):
            scales = [self.input(x.dtype, x.shape[1:2]) for _ in range(2)]
            groups = {"num_groups": math.gcd(x.shape[1], 6) % 6 or 2} if op == "Group" else {}
            self.node(f"{op}Normalization", [x, *scales], x.dtype, x.shape, **groups)
        else:
            self.node(f"Global{op}Pool", [x], x.dtype, [*x.shape[:2], *[1] * (len(x.shape) - 2)])

    def transpose(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        self.node("Transpose", [x], x.dtype, [x.shape[k] for k in order], perm=order)

    def reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        asked = [self.size(x, k) if k >= axis or self.chance() else 0 for k in range(len(shape))]
        factor = math.gcd(shape[axis], self.random.choice([2, 3, 4, 5]))
        if self.chance() and axis + 1 < len(shape):
            shape[axis : axis + 2], asked[axis : axis + 2] = [shape[axis] * shape[axis + 1]], [-1]
        elif self.chance():
            shape[axis : axis + 1], asked[axis : axis + 1] = [shape[axis] // factor, factor], [-1, factor]
        else:
            order = self.random.sample(range(len(shape)), len(shape))
            shape, asked = [shape[k] for k in order], [self.size(x, k) for k in order]
        self.node("Reshape", [x, self.listed(asked)], x.dtype, shape)

    def residual(self, x):
        self.random.choice([self.transpose, self.repeat])(self.real(x))
        self.reshape(self.results[-1])
        y = self.results[-1]
        other = self.input(y.dtype, [size if self.random.random() < 0.8 else 1 for size in y.shape])
        self.node(self.random.choice(["Add", "Mul"]), self.random.sample([y, other], 2), y.dtype)

    def regroup(self, x):
        axis, shape = self.axis(x), x.shape
        if shape[axis] == 1:
            self.node(
                "Squeeze", [x, self.ints([self.spelt(x, axis)])], x.dtype, shape[:axis] + shape[axis + 1 :]
            )
        elif self.chance():
            self.node("Flatten", [x], x.dtype, [math.prod(shape[:axis]), math.prod(shape[axis:])], axis=axis)
        else:
            self.node("Unsqueeze", [x, self.ints([axis])], x.dtype, (*shape[:axis], 1, *shape[axis:]))

    def slice(self, x):
        axis, shape = self.axis(x), list(x.shape)
        step = self.random.choice([1, 1, 1, 2, 3, -1, -2])
        start, end = (
            self.random.choice([0, 1, 2, -1, -2, -3, shape[axis] // 2, 2**63 - 1, -(2**63)]) for _ in range(2)
        )
        for ends in (start, end), (end, start), (0, 2**63 - 1)[:: 1 if step > 0 else -1]:
            if length := len(range(shape[axis])[max(ends[0], -shape[axis]) : ends[1] : step]):
                shape[axis] = length
                self.node(
                    "Slice",
                    [x, *(self.ints([k]) for k in (*ends, self.spelt(x, axis), step))],
                    x.dtype,
                    shape,
                )
                return

    def split(self, x):
        axis, shape = self.axis(x), list(x.shape)
        if shape[axis] > 1:
            shape[axis] -= shape[axis] // 2
            first = self.node("Split", [x], x.dtype, shape, axis=axis, num_outputs=2)
            shape[axis] = x.shape[axis] // 2
            self.results.append(Tensor(f"{first.name}b", x.dtype, tuple(shape)))
            self.nodes[-1].output.append(self.results[-1].name)

    def concat(self, x):
        axis = self.axis(x)

        def others(y):
            return y.dtype, len(y.shape), y.shape[:axis], y.shape[axis + 1 :]

        fresh = (*x.shape[:axis], self.random.choice([1, 2, 7]), *x.shape[axis + 1 :])
        pool = [y for y in self.results + self.inputs if others(y) == others(x)]
        parts = [
            self.random.choice(pool) if self.chance() else self.input(x.dtype, fresh)
            for _ in range(1 if self.chance() else 2)
        ]
        parts.insert(self.random.randint(0, len(parts)), x)
        shape = (*x.shape[:axis], sum(part.shape[axis] for part in parts), *x.shape[axis + 1 :])
        self.node("Concat", parts, x.dtype, shape, axis=self.spelt(x, axis))

    def repeat(self, x):
        factors = [self.random.choice([1, 1, 2, 3]) for _ in x.shape]
        shape = np.multiply(x.shape, factors)
        if self.chance():
            self.node("Tile", [x, self.ints(factors)], x.dtype, shape)
        elif self.chance():
            self.node(
                "Resize", [x, None, self.ints(factors, TensorProto.FLOAT)], x.dtype, shape, mode="nearest"
            )
        else:
            asked = [
                2,
                *(
                    3 if size == 1 else self.size(x, k) if self.chance() else 1
                    for k, size in enumerate(x.shape)
                ),
            ]
            self.node(
                "Expand",
                [x, self.listed(asked)],
                x.dtype,
                [2, *(3 if size == 1 else size for size in x.shape)],
            )

    def pad(self, x):
        mode = self.random.choice(["constant", "constant", "edge", "reflect", "wrap"])
        widths = [self.random.choice([0, 0, 0, 1, 2, -1 if size > 4 else 0]) for size in x.shape * 2]
        shape = np.add(x.shape, np.reshape(widths, (2, -1)).sum(0))
        if self.chance() and not widths[0]:
            widths[0], shape[0] = self.size(x, 0), shape[0] + x.shape[0]
        fill = self.random.choice([None, self.scalar(x.dtype), self.input(x.dtype, [])])
        self.node("Pad", [x, self.listed(widths), fill], x.dtype, shape, mode=mode)

    def gather(self, x):
        axis, dtype = self.axis(x), self.random.choice([INT64, TensorProto.INT32])
        indices = self.random.choice(
            [self.ints(-1), self.input(dtype, self.random.choice([[], [4], [2, 7]]))]
        )
        if self.random.random() < 0.2:
            indices = self.input(dtype, [4 if k == axis else size for k, size in enumerate(x.shape)])
            self.node("GatherElements", [x, indices], x.dtype, indices.shape, axis=axis)
        else:
            self.node(
                "Gather",
                [x, indices],
                x.dtype,
                (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
                axis=axis,
            )

    def mask(self, x):
        axis = self.axis(x)
        if len(x.shape) > 1 and self.chance():
            k = self.random.choice([None, self.ints(1), self.ints(-2)])
            self.node("Trilu", [x, k], x.dtype, x.shape, upper=self.chance())
        elif self.chance():
            size = self.hidden("Squeeze", [self.size(x, axis), self.ints([0])], [])
            ends = (
                [self.ints(0), size, self.ints(1)] if self.chance() else [size, self.ints(0), self.ints(-1)]
            )
            self.node("Range", ends, INT64, x.shape[axis : axis + 1])
        else:
            value = onnx.numpy_helper.from_array(np.float32([0.7]))
            self.node(
                "ConstantOfShape",
                [self.hidden("Shape", [x], [len(x.shape)])],
                FLOATS[0],
                x.shape,
                value=value,
            )

    def blocks(self, x):
        n, c, h, w = x.shape if len(x.shape) == 4 else (1, 1, 1, 1)
        if h % 2 == w % 2 == 0:
            self.node("SpaceToDepth", [x], x.dtype, (n, 4 * c, h // 2, w // 2), blocksize=2)
        elif c % 4 == 0:
            mode = self.random.choice(["DCR", "CRD"])
            self.node("DepthToSpace", [x], x.dtype, (n, c // 4, 2 * h, 2 * w), blocksize=2, mode=mode)


MOVES = [Mixer.reduce] * 4 + [Mixer.transpose, Mixer.reshape, Mixer.slice, Mixer.concat, Mixer.normalise] * 2
MOVES += [
    Mixer.by_channel,
    Mixer.regroup,
    Mixer.residual,
    Mixer.split,
    Mixer.repeat,
    Mixer.pad,
    Mixer.gather,
    Mixer.mask,
    Mixer.blocks,
]


def mixed_graph(seed, types=TYPES, ops=(OPS, COMMON, COMMON), opset=OPSET):
    mixer = Mixer(seed, types, opset)
    rng = mixer.random
    first = mixer.input(
        rng.choice([FLOATS[0], rng.choice(types)]), rng.choices([1, 3, 4, 6, 8, 14, 40], k=rng.randint(1, 4))
    )
    while len(mixer.results) < 1 + seed % 11:
        small = [
            x
            for x in [first, *mixer.results]
            if math.prod(x.shape) < MOST_ELEMENTS and len(x.shape) < MOST_AXES
        ]
        x = rng.choice(small[-3:] or [mixer.input(FLOATS[0], [6, 14])])
        mixer.dims = x.shape
        if x.shape and rng.random() < 0.6:
            rng.choice(MOVES)(mixer, x)
        else:
            mixer.grow(rng.choice(rng.choice(ops)))
    return pruned(mixer.model())


def pruned(model, outputs=None):
    """Without the nodes and inputs that these outputs, or the model's own, do not need."""
    graph = model.graph
    outputs = graph.output if outputs is None else outputs
    needed, nodes = {value.name for value in outputs}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.insert(0, node)
    graph = helper.make_graph(nodes, graph.name, [x for x in graph.input if x.name in needed], outputs)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def shrunk(model, fails):
    """A smaller model for which `fails` still holds: one with fewer outputs, earlier ones, or a node passed over."""

    def smaller():
        computed = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output]
        outputs = list(model.graph.output)
        yield from (pruned(model, [onnx.ValueInfoProto(name=name)]) for name in computed)
        yield from (pruned(model, outputs[:k] + outputs[k + 1 :]) for k in range(len(outputs)) if outputs[1:])
        for node in (node for node in model.graph.node if node.input):
            copy = pruned(model)
            for reader in copy.graph.node:
                reader.input[:] = [node.input[0] if name == node.output[0] else name for name in reader.input]
            yield pruned(copy)

    def size(model):
        return len(model.graph.node) + len(model.graph.output)

    while simpler := next((x for x in smaller() if size(x) < size(model) and fails(x)), None):
        model = simpler
    return model
