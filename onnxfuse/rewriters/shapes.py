"""Types and shapes, from two sources that are run side by side, node by node.

ONNX's own inference is the proof. It gets a symbol of its own for each free size, so that it can never take
two sizes to be equal for their names. onnx-shape-inference follows shape arithmetic much further, but takes
any two symbols that meet to be equal: it gives the expected sizes, and the ranks that ONNX cannot find.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from onnxfuse.format.body import Array, schema_of
from onnxfuse.rewriters.facts import Fact, Facts, Symbol
from onnxfuse.rewriters.folding import folded
from onnxfuse.rewriters.graphs import attribute, constant, is_op, operands, small_constant, subgraphs

# An element type, 0 if unknown, and sizes, None if the rank is unknown.
type Sizes = list[int | str | None]
type Known = tuple[int, Sizes | None]

# What a size is taken to be when nothing says. They differ, so that sizes are not expected to be equal by
# chance, and survive the five halvings of an image pyramid.
LARGE = range(160, 1184, 64)
# The operands of these line up, axis by axis.
MEETING = ("Add", "Sub", "Mul", "Div", "Pow", "Where", "Sum", "Max", "Min", "Concat")


def infer(model: ir.Model, samples: Mapping[str, Sequence[int]]) -> Facts:
    """`samples` has typical shapes for some of the model's inputs. The model is left as it was."""
    values = [v for graph in model.graphs() for v in (*graph.inputs, *graph.initializers.values())]
    values += [value for node in model.graph.all_nodes() for value in node.outputs]
    declared = {
        value: (value.type, value.shape, value.const_value, dict(value.metadata_props)) for value in values
    }
    inference = _Inference(model, {value: _declared(value) for value in values})
    try:
        inference.run(model.graph, samples)
        return {value: fact for value in values if (fact := inference.fact(value))}
    finally:
        # The library works in place.
        for value, (kind, shape, tensor, metadata) in declared.items():
            value.type, value.shape, value.const_value = kind, shape, tensor
            value.metadata_props.clear()
            value.metadata_props.update(metadata)


def _scaled(library: ShapeInferenceContext, node: ir.Node) -> None:
    """Neither source knows Scaler and Normalizer, which start most of scikit-learn's pipelines."""
    library.set_shape_and_dtype(node.outputs[0], operands(node)[0].shape, ir.DataType.FLOAT)


def _declared(value: ir.Value) -> Known:
    if not isinstance(value.type, ir.TensorType):
        return 0, None
    if value.shape is None:
        return value.type.dtype, None
    return value.type.dtype, [(d if d >= 0 else None) if isinstance(d, int) else d.value for d in value.shape]


def _rank_only(known: Known) -> Known:
    return known[0], None if known[1] is None else [None] * len(known[1])


def _common(a: Known, b: Known) -> Known:
    """What holds of a value that may be either."""
    if a[1] is None or b[1] is None or len(a[1]) != len(b[1]):
        return a[0] or b[0], None
    return a[0] or b[0], [x if x == y else None for x, y in zip(a[1], b[1], strict=True)]


class _Inference:
    def __init__(self, model: ir.Model, declared: Mapping[ir.Value, Known]) -> None:
        registry.collect()
        self._model, self._declared = model, declared
        self._opsets = [onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
        self._library = ShapeInferenceContext(model.opset_imports, policy="override")
        self._types: dict[ir.Value, onnx.TypeProto] = {}
        self._symbols: dict[str, Symbol] = {}
        self._typical: dict[str, int] = {}
        self._large = itertools.cycle(LARGE)
        self._contents: dict[ir.Value, Array] = {}

    def run(self, graph: ir.Graph, samples: Mapping[str, Sequence[int]]) -> None:
        aliases: dict[str, str] = {}
        for value in graph.inputs:
            dtype, sizes = self._declared[value]
            # onnxruntime holds inputs to their declared ranks and fixed sizes, but not to their names.
            proven = sizes and [size if isinstance(size, int) else self._symbol(size) for size in sizes]
            self._set(value, (dtype, proven))
            if sizes and proven:
                named = zip(sizes, proven, strict=True)
                hints = [
                    aliases.setdefault(s, str(p)) if isinstance(s, str) and s != "?" else p for s, p in named
                ]
                value.shape = ir.Shape(hints)
                self._typical.update(zip(map(str, hints), samples.get(value.name or "", ()), strict=False))
        self._walk(graph)

    def fact(self, value: ir.Value) -> Fact | None:
        dtype, sizes = self._known(value)
        if not dtype or sizes is None or value.shape is None:
            return None
        proven = tuple(size if isinstance(size, int) else self._symbols[str(size)] for size in sizes)
        hints = [p if isinstance(p, int) else hint for p, hint in zip(proven, value.shape, strict=True)]
        expected = tuple(hint if isinstance(hint, int) else str(hint) for hint in hints)
        typical = tuple(figure if figure >= 0 else LARGE[0] for figure in map(self._figure, hints))
        items = (
            tuple(map(self._figure, self._items(value))) if all(isinstance(s, int) for s in proven) else ()
        )
        return Fact(ir.DataType(dtype), proven, expected, typical, items, self._contents.get(value))

    def _items(self, value: ir.Value) -> Sequence[int | ir.SymbolicDim]:
        # The library would read any constant, however large.
        if constant(value) is not None and small_constant(value) is None:
            return ()
        return (None if value.is_graph_input() else self._library.get_symbolic_value(value)) or ()

    def _figure(self, size: int | ir.SymbolicDim) -> int:
        if isinstance(size, int):
            return size
        if str(size) not in self._typical:
            for name in sorted(size.free_symbols() - self._typical.keys()):
                self._typical[name] = next(self._large)
            figure = size.evaluate(self._typical)
            self._typical[str(size)] = figure if isinstance(figure, int) else next(self._large)
        return self._typical[str(size)]

    def _content(self, value: ir.Value) -> Array | None:
        return self._contents[value] if value in self._contents else small_constant(value)

    def _walk(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if (tensor := constant(value)) is not None:
                self._set(value, (tensor.dtype, list(tensor.shape.numpy())))
        for node in graph:
            for value in node.outputs:
                value.type = value.shape = None
                value.metadata_props.clear()
                self._types.pop(value, None)
                self._contents.pop(value, None)
            if is_op(node, "If", "Loop", "Scan"):
                for value, known in zip(node.outputs, self._control_flow(node), strict=False):
                    self._set(value, known)
            elif is_op(node, "Constant") and (tensor := constant(node.outputs[0])) is not None:
                self._set(node.outputs[0], (tensor.dtype, list(tensor.shape.numpy())))
            else:
                self._node(node)
                self._fold(node)
                self._meet(node)

    def _meet(self, node: ir.Node) -> None:
        """Gives unknown sizes that meet one figure, so that a group and its nodes are costed alike."""
        if not is_op(node, *MEETING):
            return
        shapes = [list(value.shape or ()) for value in operands(node)]
        for axis in range(-max(map(len, shapes), default=0), 0):
            if node.op_type == "Concat" and attribute(node, "axis", 0) in (axis, axis + len(shapes[0])):
                continue
            sizes = [shape[axis] for shape in shapes if -axis <= len(shape) and shape[axis] != 1]
            names = [str(size) for size in sizes]
            free = [name for name in names if name.isidentifier() and name not in self._typical]
            if free and len(set(names)) > 1:
                leader = next((size for size in sizes if str(size) not in free), sizes[0])
                self._typical.update(dict.fromkeys(free, self._figure(leader)))

    def _fold(self, node: ir.Node) -> None:
        opset = self._model.opset_imports.get("", 1)
        content = folded(node, opset, self._content, lambda value: self._known(value)[1])
        if content is not None:
            self._contents[node.outputs[0]] = content
            self._set(node.outputs[0], (ir.DataType.from_numpy(content.dtype), list(content.shape)))
            node.outputs[0].const_value = ir.tensor(content)

    def _node(self, node: ir.Node) -> None:
        opset = self._model.opset_imports.get(node.domain, 1)
        schema = schema_of(node.domain, node.op_type, opset)
        proof = self._prove(node, schema) if schema else {}
        # Without axes, Squeeze's rank depends on sizes, and the library takes symbols not to be 1.
        guesses = is_op(node, "Squeeze") and len(operands(node)) == 1 and "axes" not in node.attributes
        scales = node.domain == "ai.onnx.ml" and node.op_type in ("Scaler", "Normalizer")
        rule = _scaled if scales else registry.get(node.domain, node.op_type, version=opset)
        if rule and proof is not None and not guesses and not any(subgraphs(node)):
            with suppress(Exception):  # what it cannot work out is simply unknown
                rule(self._library, node)

        for value in node.outputs:
            kind = (proof or {}).get(value.name or "", onnx.TypeProto())
            if kind.WhichOneof("value") not in (None, "tensor_type"):
                self._types[value] = kind
                continue
            (dtype, sizes), hinted = _parse(kind), _declared(value)
            if not schema and hinted[1] is None:
                # Only the model's author knows what a custom op gives.
                hinted = (hinted[0] or self._declared[value][0], self._declared[value][1])
                value.shape = hinted[1] and ir.Shape([s if isinstance(s, int) else None for s in hinted[1]])  # type: ignore[assignment]
            self._set(
                value, (dtype or hinted[0], _rank_only(hinted)[1] if sizes is None else sizes), keep=True
            )

    def _prove(self, node: ir.Node, schema: onnx.defs.OpSchema) -> dict[str, onnx.TypeProto] | None:
        """None if the op does not take such inputs or attributes."""
        inputs = {value.name or "": value for value in operands(node)}
        if any(value not in self._types for value in inputs.values()) or any(subgraphs(node)):
            return {}
        types = {name: self._types[value] for name, value in inputs.items()}
        arrays = {name: self._content(value) for name, value in inputs.items()}
        data = {
            name: onnx.numpy_helper.from_array(array) for name, array in arrays.items() if array is not None
        }
        try:
            proto = ir.serde.serialize_node(node)
            return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, self._opsets)
        except onnx.shape_inference.InferenceError:
            return {}  # onnxruntime is more lenient about shapes, such as that of STFT's signal
        except (onnx.checker.ValidationError, ValueError, RuntimeError):
            return None

    def _control_flow(self, node: ir.Node) -> list[Known]:
        bodies = list(subgraphs(node))
        if node.op_type == "If" and len(bodies) == 2:
            branches = [self._enter(body, []) for body in bodies]
            return [_common(a, b) for a, b in zip(*branches, strict=False)]
        if len(bodies) != 1 or (node.op_type == "Scan" and self._model.opset_imports[""] < 9):
            return []
        given = [_rank_only(self._known(value)) for value in node.inputs]
        is_loop = node.op_type == "Loop"
        if is_loop:
            counters = [_rank_only(self._declared[value]) for value in bodies[0].inputs[:1]]
            # The condition comes round again from the body, which may give it another rank.
            counters.append((ir.DataType.BOOL, None))
            carried, slices = given[2:], []
        else:
            states = len(given) - attribute(node, "num_scan_inputs", 0)
            slices = [(dtype, sizes and sizes[1:]) for dtype, sizes in given[states:]]
            counters, carried = [], given[:states]
        # By induction: a carried value keeps its rank if the body, given that rank, gives it back.
        while True:
            returned = self._enter(bodies[0], counters + carried + slices)
            results = list(map(_rank_only, returned[1:] if is_loop else returned))
            kept = [_common(a, b) for a, b in zip(carried, results, strict=False)]
            if kept == carried:
                # A loop that never runs gives its stacked outputs whatever rank it likes.
                stacked = [(t, None if s is None or is_loop else [None, *s]) for t, s in results[len(kept) :]]
                return [*kept, *stacked]
            carried = kept

    def _enter(self, body: ir.Graph, arguments: Sequence[Known]) -> list[Known]:
        for value, (dtype, sizes) in zip(body.inputs, arguments, strict=False):
            self._set(value, (dtype or self._declared[value][0], sizes))
        self._walk(body)
        return [self._known(value) for value in body.outputs]

    def _known(self, value: ir.Value | None) -> Known:
        return _parse(self._types[value]) if value in self._types else (0, None)

    def _symbol(self, name: str | None = None) -> str:
        key = f"s{len(self._symbols)}"
        self._symbols[key] = Symbol(name)
        return key

    def _set(self, value: ir.Value, known: Known, keep: bool = False) -> None:
        """Record what is proven. With `keep`, the library's own sizes stand if they have the proven rank."""
        dtype, sizes = known
        sizes = sizes and [self._symbol() if size is None else size for size in sizes]
        if dtype:
            self._types[value] = onnx.helper.make_tensor_type_proto(dtype, sizes)
            value.type = ir.TensorType(ir.DataType(dtype))
        if sizes is None:
            value.shape = None
        elif keep and isinstance(value.shape, ir.Shape) and len(value.shape) == len(sizes):
            pairs = zip(sizes, value.shape, strict=True)
            value.shape = ir.Shape(
                [s if isinstance(s, int) or getattr(d, "value", d) is None else d for s, d in pairs]
            )
        else:
            value.shape = ir.Shape(sizes)


def _parse(kind: onnx.TypeProto) -> Known:
    tensor = kind.tensor_type
    if not tensor.HasField("shape"):
        return tensor.elem_type, None
    fixed = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    ]
    return tensor.elem_type, fixed
