"""Names that would take over a terminal, a web page or a JSON file."""

import onnx

HOSTILE = "[red]\x1b[2J\n\"'\\ 名 $data </script><!-- <img src=x onerror=\"document.title='taken'\">"


def with_hostile_names(given):
    """A copy of a model without weights, in which each node and value has such a name."""
    model = onnx.ModelProto.FromString(given.SerializeToString())
    for value in (*model.graph.input, *model.graph.output):
        value.name += HOSTILE
    for node in model.graph.node:
        node.input[:] = [name + HOSTILE for name in node.input]
        node.output[:] = [name + HOSTILE for name in node.output]
        node.name = f"node {node.output[0]}"
    return model
