"""What onnxruntime does better itself. It optimises after us and cannot see into a group.

Each rule yields the nodes to leave alone. A rule that claims too much costs a small gain; one that claims too
little makes a model slower. So they lean towards claiming.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from onnxfuse.devices import Device
from onnxfuse.rewriters.facts import Facts
from onnxfuse.rewriters.graphs import (
    RANDOM,
    SMALL,
    attribute,
    constant,
    is_op,
    is_view,
    only_consumer,
    operands,
    permutation,
    producer,
    reads,
    small_constant,
    subgraphs,
)

_CONV_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip")
_GEMM_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Elu", "Selu", "ThresholdedRelu")
_BLOCKED_SOURCES = ("Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_BLOCKED_UNARY = {"Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "QuickGelu"}
_BLOCKED_UNARY |= {"BatchNormalization", "Resize", "Upsample"}

# The nodes from the end of BERT's attention back to the sum before its norm, when the norm is written out.
ATTENTION_DEPTH = 21

type Chain = Sequence[tuple[str, ...]]


def left_to_host(graph: ir.Graph, facts: Facts, folded: set[ir.Value], device: Device) -> dict[ir.Node, str]:
    """The nodes to keep out of groups, with the reasons. Adds to `folded` what onnxruntime will fold."""
    host = _Host(graph, facts, folded, device)
    rules: dict[str, Callable[[], Iterator[ir.Node]]] = {
        "onnxruntime folds it into a constant": host.constants,
        "it computes a shape": host.shape_arithmetic,
        "onnxruntime fuses it into a convolution": host.convolution_tails,
        "onnxruntime runs it in the blocked layout of its convolutions": host.blocked,
        "onnxruntime fuses it into a matrix product": host.gemm_tails,
        "onnxruntime fuses it into attention": host.attention,
        "onnxruntime fuses it into a quantised op": host.quantised,
        "onnxruntime cancels the transposes around it": host.between_transposes,
    }
    for reason, rule in rules.items():
        for node in list(rule()):
            host.claimed.setdefault(node, reason)
    return host.claimed


def is_free(node: ir.Node) -> bool:
    """A scale next to a MatMul costs onnxruntime nothing. It costs a group nothing either."""
    factors = node.inputs[1:] if node.op_type == "Div" else node.inputs
    if not (is_op(node, "Mul", "Div") and any(map(_is_scalar, factors))):
        return False
    before = [value.producer() for value in operands(node)]
    return is_op(only_consumer(node), "MatMul") or any(
        n and is_op(n, "MatMul") and only_consumer(n) for n in before
    )


def _only_moves(node: ir.Node) -> bool:
    return is_view(node) or is_op(node, "Transpose", "Slice", "Resize", "Expand", "Tile", "Gather")


def _reduces(node: ir.Node) -> bool:
    return node.op_type.startswith("Reduce") or node.op_type.endswith(("Softmax", "LayerNormalization"))


def _undoes(order: Sequence[int], earlier: Sequence[int]) -> bool:
    return len(earlier) == len(order) and [earlier[axis] for axis in order] == sorted(earlier)


def _is_scalar(value: ir.Value | None) -> bool:
    return (array := small_constant(value)) is not None and array.size == 1


def _follow(node: ir.Node, chain: Chain) -> list[ir.Node]:
    """The nodes after `node`, if it leads through just these ops. Casts between them are passed over."""
    found = []
    for op_types in chain:
        following = only_consumer(node)
        if following and is_op(following, "Cast"):
            found.append(following)
            following = only_consumer(following)
        if following is None or not is_op(following, *op_types):
            return []
        found.append(node := following)
    return found


class _Host:
    def __init__(self, graph: ir.Graph, facts: Facts, folded: set[ir.Value], device: Device) -> None:
        self.on_cpu = device is Device.CPU
        self.graph, self.facts, self.folded = graph, facts, folded
        self.claimed: dict[ir.Node, str] = {}

    def constants(self) -> Iterator[ir.Node]:
        for node in self.graph:
            if node.op_type in RANDOM or is_op(node, "DequantizeLinear") or any(subgraphs(node)):
                continue
            if all(map(self._is_constant, reads(node))) or self._reads_fixed_size(node):
                self.folded.update(node.outputs)
                yield node

    def shape_arithmetic(self) -> Iterator[ir.Node]:
        sizes: set[ir.Value] = set()
        for node in self.graph:
            derived = all(value in sizes or self._is_constant(value) for value in operands(node))
            if is_op(node, "Shape", "Size") or (derived and all(map(self._is_short_list, node.outputs))):
                sizes.update(node.outputs)
                yield node

    def convolution_tails(self) -> Iterator[ir.Node]:
        for pad in self._all("Pad"):
            fixed = (
                all(map(self._is_constant, operands(pad)[1:]))
                and attribute(pad, "mode", "constant") == "constant"
            )
            if fixed and is_op(only_consumer(pad), "Conv", "MaxPool", "AveragePool"):
                yield pad
        for conv in self._all("Conv"):
            node = only_consumer(conv)
            while node and is_op(node, "BatchNormalization", "Mul", "Add") and self._is_per_channel(node):
                yield node
                node = only_consumer(node)
            if (
                node
                and is_op(node, "Add", "Sum")
                and self._rank(node.outputs[0]) == 4
                and self._is_even(node)
            ):
                yield node
                node = only_consumer(node)
            if node and is_op(node, *_CONV_ACTIVATIONS):
                yield node

    def blocked(self) -> Iterator[ir.Node]:
        """On x86, a group between two convolutions would cost a reorder on each side."""
        blocked: set[ir.Value] = set()
        for node in self.graph:
            fact = self.facts.get(node.outputs[0]) if node.outputs else None
            if not self.on_cpu or fact is None or fact.rank != 4 or fact.dtype != ir.DataType.FLOAT:
                continue
            variable = [value for value in operands(node) if not self._is_constant(value)]
            if is_op(node, *_BLOCKED_SOURCES):
                blocked.add(node.outputs[0])
                if blocked.intersection(variable):
                    yield node
            elif self._order(node) == (0, 3, 1, 2) and is_op(only_consumer(node), "Conv"):
                yield node  # the reorder into the blocked layout takes channels last just as well
            elif self._order(node) == (0, 2, 3, 1) and blocked.intersection(variable):
                yield node
            elif variable and variable[0] in blocked:
                # A product that broadcasts, as in squeeze-and-excite, leaves the layout. A sum does not.
                joins = is_op(node, "Add", "Sum", "Concat") or (is_op(node, "Mul") and self._is_even(node))
                joins &= set(operands(node)) <= blocked
                scales = is_op(node, "Mul") and self._is_per_channel(node)
                kept = joins or scales or node.op_type in _BLOCKED_UNARY or node in self.claimed
                for member in [node] if kept else self._gelu(node):
                    blocked.add(member.outputs[0])
                    yield member

    def gemm_tails(self) -> Iterator[ir.Node]:
        # A kernel must divide exactly, which is slow. The product takes the reciprocal for nothing.
        yield from filter(is_free, self._all("Div") if self.on_cpu else ())
        for turn in self._all("Transpose"):
            order, users = self._order(turn), turn.outputs[0].consumers()
            swaps = order == (*range(len(order) - 2), len(order) - 1, len(order) - 2)
            if swaps and users and all(is_op(user, "MatMul", "Gemm") or is_free(user) for user in users):
                yield turn
        for product in self._all("MatMul", "Gemm"):
            node = only_consumer(product)
            if product.op_type == "MatMul":
                left, right = self.facts.get(operands(product)[0]), self.facts.get(operands(product)[-1])
                # With fixed sizes, onnxruntime flattens the left operand to make a Gemm.
                if not (left and right and right.rank == 2 and (left.rank == 2 or left.is_static)):
                    continue
                if node is None or not is_op(node, "Add"):
                    continue
                yield node
                node = only_consumer(node)
            if node and self.on_cpu and is_op(node, *_GEMM_ACTIVATIONS):
                yield node

    def attention(self) -> Iterator[ir.Node]:
        """That of the first BERT exports, whose mask is (1 - mask) * -10000, with the norm before it."""
        for softmax in self._all("Softmax"):
            add = producer(softmax)
            scale = producer(add, 1) if add and is_op(add, "Add") else None
            flip = producer(scale) if scale and is_op(scale, "Mul") else None
            if not (add and flip and is_op(flip, "Sub") and is_op(producer(add), "Div")):
                continue
            last = _follow(softmax, [("MatMul",), ("Transpose",), ("Reshape",)])
            front = last[-1:]
            for _ in range(ATTENTION_DEPTH):
                yield from front
                front = list(dict.fromkeys(filter(None, (v.producer() for n in front for v in operands(n)))))

    def quantised(self) -> Iterator[ir.Node]:
        for quantise in self._all("QuantizeLinear"):
            node = producer(quantise)
            if node and is_op(node, "Relu", "Clip"):
                yield node
                node = producer(node)
            if node and any(is_op(value.producer(), "DequantizeLinear") for value in operands(node)):
                yield node
        # onnxruntime moves quantisation across ops that only move elements.
        for node in self._all("DequantizeLinear"):
            while (following := only_consumer(node)) and _only_moves(node := following):
                yield node
        for node in self._all("QuantizeLinear"):
            while (before := producer(node)) and _only_moves(node := before):
                yield node
        for product in self._all("MatMulInteger"):
            tail = _follow(product, [("Mul",)])
            scales = [
                n for node in tail[-1:] for v in operands(node) if (n := v.producer()) and is_op(n, "Mul")
            ]
            bias = _follow(tail[-1], [("Add",)]) if tail else []
            yield from tail + scales + [n for n in bias if any(map(self._is_constant, operands(n)))]

    def between_transposes(self) -> Iterator[ir.Node]:
        """onnxruntime pushes a Transpose through other nodes to meet its inverse, and may then fuse more.

        Where a reduction lies between the two, a group does better: it moves nothing either.
        """
        orders: dict[ir.Value, tuple[int, ...]] = {}
        reduced: dict[ir.Value, tuple[int, ...]] = {}
        for node in self.graph:
            order = self._order(node)
            carried = [orders[value] for value in operands(node) if value in orders]
            past = [reduced[value] for value in operands(node) if value in reduced]
            if order:
                if not (past and _undoes(order, past[0])):
                    orders[node.outputs[0]] = order
            elif _reduces(node) or (past and not is_op(node, "Conv", "MatMul")):
                reduced.update(dict.fromkeys(node.outputs, next(filter(None, carried + past), ())))
            elif carried and (self._keeps_shape(node) or is_op(node, "Concat", "Pad", "Resize", "Slice")):
                orders[node.outputs[0]] = carried[0]
        leads_back: set[ir.Value] = set()
        for node in reversed(self.graph):
            undone = self._order(node)
            if undone and _undoes(undone, orders.get(operands(node)[0], ())):
                leads_back.add(operands(node)[0])
                yield node
            elif node.outputs and node.outputs[0] in leads_back:
                leads_back.update(value for value in operands(node) if value in orders and not undone)
                yield node

    def _all(self, *op_types: str) -> list[ir.Node]:
        return [node for node in self.graph if is_op(node, *op_types) and node.outputs]

    def _rank(self, value: ir.Value) -> int | None:
        return self.facts[value].rank if value in self.facts else None

    def _is_constant(self, value: ir.Value) -> bool:
        return value in self.folded or constant(value) is not None

    def _is_short_list(self, value: ir.Value) -> bool:
        fact = self.facts.get(value)
        if fact is None or fact.rank > 1:
            return False
        return all(isinstance(size, int) and size <= SMALL for size in fact.expected)

    def _reads_fixed_size(self, node: ir.Node) -> bool:
        fact = self.facts.get(operands(node)[0]) if is_op(node, "Shape", "Size") else None
        return fact is not None and fact.is_static

    def _is_per_channel(self, node: ir.Node) -> bool:
        """Whether a node's other operands are constants that vary along the channels at most."""
        constants = [value for value in operands(node) if self._is_constant(value)]
        rank = self._rank(node.outputs[0])
        if len(constants) != len(operands(node)) - 1 or rank is None or constants[0] not in self.facts:
            return False
        sizes = self.facts[constants[0]].expected
        varying = [position for position, size in enumerate(sizes, rank - len(sizes)) if size != 1]
        return (
            is_op(node, "BatchNormalization")
            or varying == [1]
            or (not sizes)
            or (len(sizes) >= rank - 1 and not varying)
        )

    def _is_even(self, node: ir.Node) -> bool:
        """Whether all of a node's operands are expected to be as large as its result."""
        facts = [self.facts.get(value) for value in [*operands(node), node.outputs[0]]]
        return len({fact and tuple(size == 1 for size in fact.expected) for fact in facts}) == 1

    def _keeps_shape(self, node: ir.Node) -> bool:
        result = self.facts.get(node.outputs[0]) if node.outputs else None
        given = [self.facts[value].expected for value in operands(node) if value in self.facts]
        return (
            result is not None and result.expected in given and not is_op(node, "Conv", "MatMul", "Reshape")
        )

    def _order(self, node: ir.Node) -> tuple[int, ...]:
        if not is_op(node, "Transpose") or node.outputs[0] not in self.facts:
            return ()
        return permutation(node, self.facts[node.outputs[0]].rank)

    def _gelu(self, start: ir.Node) -> list[ir.Node]:
        """The nodes of the GELU that starts at this Div, which onnxruntime will make one op."""
        nodes = _follow(start, [("Erf",), ("Add",), ("Mul",)]) if is_op(start, "Div") else []
        if not nodes:
            return []
        # The factor of a half comes before the last product or after it.
        before = [
            n for v in operands(nodes[-1]) if v not in start.inputs and (n := v.producer()) not in nodes
        ]
        return [start, *nodes, *(filter(None, before) if before else _follow(nodes[-1], [("Mul",)]))]
