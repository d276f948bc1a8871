"""A fused model to one of plain nodes, for runtimes that do not read local functions."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnxfuse.errors import about, damage_reported
from onnxfuse.files import check_destinations, staged_together, weights_path
from onnxfuse.format import groups
from onnxfuse.format.body import Body
from onnxfuse.modelfile.read import read
from onnxfuse.modelfile.write import needs_weights_file, skeleton_of, write
from onnxfuse.rewriters.graphs import is_op


def unfuse(fused: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> list[Path]:
    """Write a fused model with each group's own nodes in its place, and return the files, the model first.

    Raises OnnxfuseError, having written nothing, if that fails.

    Args:
        fused: The fused model's path. Its library is not needed.
        output: The new model's path; by default, `model.unfused.onnx` beside `model.fused.onnx`.
    """
    path = Path(output or f"{os.fspath(fused).removesuffix('.onnx').removesuffix('.fused')}.unfused.onnx")
    with about(fused), damage_reported():
        source = read(fused)
        dissolve(source.model, groups.stored(skeleton_of(source))[1])
        weights = [weights_path(path)] if needs_weights_file(source) else []
        check_destinations([*weights, path], source.files)
        with staged_together([*weights, path]) as folder:
            write(source, folder / path.name, bool(weights))
    return [path, *weights]


def dissolve(model: ir.Model, bodies: Sequence[Body]) -> dict[str | None, list[ir.Node]]:
    """Rewrites the model in place. Returns the node for each step of each group, by the group's name."""
    by_name, steps = {body.name: body for body in bodies}, {}
    for scope in (model.graph, *(function.graph for function in model.functions.values())):
        names = _Names(scope)
        for call in list(filter(groups.is_group, scope.all_nodes())):
            plain = groups.function(by_name[call.op_type], call.domain, model.opset_imports)
            steps[call.name] = _replace(call, plain, names)
        for domain in [domain for domain in scope.opset_imports if domain.startswith(groups.DOMAIN_PREFIX)]:
            del scope.opset_imports[domain]
    for key in [key for key in model.functions if key[0].startswith(groups.DOMAIN_PREFIX)]:
        del model.functions[key]
    return steps


def _replace(call: ir.Node, plain: ir.Function, names: _Names) -> list[ir.Node]:
    """The call's results keep their names and all that is declared of them."""
    assert call.graph is not None
    labels = iter(groups.node_names(ir.serde.serialize_node(call)))
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(plain.inputs, call.inputs, strict=True))
    results = dict(zip(plain.outputs, call.outputs, strict=True))
    made = []
    for step in plain:
        name = _claim(f"{call.name}_constant" if is_op(step, "Constant") else next(labels), names.nodes)
        operands = [values.get(value) for value in step.inputs]
        node = ir.Node(
            step.domain, step.op_type, operands, step.attributes, num_outputs=len(step.outputs), name=name
        )
        call.graph.insert_before(call, node)
        made.append(node)
        for number, (inner, new) in enumerate(zip(step.outputs, node.outputs, strict=True)):
            values[inner] = new
            if old := results.get(inner):
                new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
                new.metadata_props.update(old.metadata_props)
                new.meta.update(old.meta)
                old.replace_all_uses_with(new, replace_graph_outputs=True)
            else:
                new.name = inner.name and _claim(f"{name}_output_{number}", names.values)
    call.graph.remove(call, safe=True)
    return [node for node in made if not is_op(node, "Constant")]


class _Names:
    """Those in use in a graph and the graphs inside it."""

    def __init__(self, graph: ir.Graph) -> None:
        self.nodes = {node.name for node in graph.all_nodes()}
        self.values = {value.name for node in graph.all_nodes() for value in node.outputs}
        for inner in (graph, *graph.subgraphs()):
            self.values.update(inner.initializers, (value.name for value in inner.inputs))


def _claim(wanted: str, taken: set[str | None]) -> str:
    """Several groups may hold a copy of one node, and onnxruntime refuses two nodes of one name."""
    names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(1)))
    taken.add(name := next(name for name in names if name not in taken))
    return name
