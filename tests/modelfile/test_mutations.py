"""A damaged model is rewritten or refused with a message. Nothing else may be raised."""

import random

import onnx
import pytest

from onnxfuse import OnnxfuseError
from onnxfuse.errors import about, damage_reported
from onnxfuse.format import groups
from onnxfuse.kernels import backend
from onnxfuse.kernels.cpu.source import cpu_source
from onnxfuse.kernels.schedule import schedule
from onnxfuse.modelfile.read import read
from onnxfuse.modelfile.write import digest, skeleton_of, weight_bytes, write
from onnxfuse.rewriters.choosing import Choices
from onnxfuse.rewriters.fuse import fuse
from tests.support.mixed_graphs import mixed_graph
from tests.support.models import DOMAIN, normal, parse, rewritten

BRANCHING = """(bool c, int64 n, float[1,4,H,W] x) => (float[?,?,?,?] y) <float three = {3}, int64[2] pads = {1, 1}> {
    a = Conv(x, w)  s = Add(a, three)  t = Transpose<perm = [0, 2, 3, 1]>(s)  f = acme.F(t)
    l = Loop(n, c, f) <body = b (int64 i, bool k, float[?,?,?,?] v) => (bool d, float[?,?,?,?] u) { d = Not(k)  e = Exp(v)  u = Neg(e) }>
    y = If(c) <then_branch = p () => (float[?,?,?,?] q) { q = MatMul(l, l) }, else_branch = r () => (float[?,?,?,?] z) { z = Softmax(l) }> }"""


def originals():
    model = parse(BRANCHING, w=normal(4, 4, 1, 1))
    model.functions.append(
        onnx.parser.parse_function('<domain: "acme", opset_import: ["" : 20]> F (p) => (q) { q = Relu(p) }')
    )
    return [model, model, rewritten(model)[0], *map(mixed_graph, (9, 10, 21))]


@pytest.mark.parametrize("seed", range(2))
def test_mutated_files(seed, tmp_path):
    rng, path, outcomes = random.Random(seed), tmp_path / "m.onnx", set()
    for content in [model.SerializeToString() for model in originals()] * 100:
        damaged = bytearray(content)
        for place in rng.sample(range(len(content)), rng.randint(1, 3)):
            damaged[place] = rng.choice([0, 1, 2, 7, 127, 255, rng.choice(content), damaged[place] ^ 1])
        path.write_bytes(damaged)
        try:
            with about(path), damage_reported():
                source = read(path)
                weight_bytes(source)
                if not groups.calls(skeleton_of(source)):
                    fuse(
                        source.model,
                        source.weights.array,
                        DOMAIN + digest(source, ""),
                        backend,
                        Choices(fuse_all=rng.random() < 0.5),
                    )
                outcomes.add(
                    bool([cpu_source(schedule(body)) for body in groups.stored(skeleton_of(source))[1]])
                )
                write(source, tmp_path / "out.onnx", has_weights=False)
        except OnnxfuseError as error:
            assert "\n" not in str(error)
            outcomes.add("refused")
    assert outcomes >= {True, "refused"}
