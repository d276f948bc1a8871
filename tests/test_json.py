"""docs/json.md against what the commands print."""

import json
import re
from pathlib import Path

import onnx
import pytest
from typer.testing import CliRunner

import onnxfuse
from onnxfuse.benching import measure
from onnxfuse.cli import app
from onnxfuse.timing import Duel
from tests.support.models import normal, parse

PAGE = (Path(__file__).parents[1] / "docs/json.md").read_text(encoding="utf-8")
SECTIONS = {text.partition("\n")[0]: text for text in PAGE.split("\n## ")[1:]}
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
MODEL = parse(
    """(float[1,8,H,W] x, float[N,8] v) => (float[1,8,H,W] y, float[N,8] z, float[N,8] u)
    <float zero = {0}, float three = {3}, float six = {6}> {
        c = Conv(x, w)  a = Add(c, three)  k = Clip(a, zero, six)  m = Mul(c, k)  y = Div(m, six)
        e = Exp(v)  z = Neg(e)  p = MatMul(v, q)  n = Neg(p)  u = Exp(n) }""",
    w=normal(8, 8, 1, 1),
    q=normal(8, 8),
)


def documented(section, prefix=""):
    """Each key's path, with its types and whether it is only there sometimes."""
    for keys, kind, meaning in re.findall(
        r"^\| (`.*?) \| (.*?) \| (.*) \|$", SECTIONS[section], re.MULTILINE
    ):
        for key in re.findall("`(.*?)`", keys):
            if link := re.match(r"\[(\w+)\]", kind):
                inner = documented(link[1], f"{prefix}{key}.")
                yield from (
                    (path, types, sometimes or meaning.startswith("Only")) for path, types, sometimes in inner
                )
            else:
                yield prefix + key, kind.split(" or "), meaning.startswith("Only")


def leaves(value, paths, path=""):
    if isinstance(value, dict):
        has_free_keys = any(known.startswith(f"{path}.*") for known in paths)
        for key, item in value.items():
            yield from leaves(item, paths, f"{path}.{'*' if has_free_keys else key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, paths, f"{path}[]")
    else:
        yield path, TYPES[type(value)]


@pytest.mark.parametrize(
    ("section", "lines"),
    [
        ("optimize", ["optimize m.onnx --bench", "demo"]),
        pytest.param(
            "optimize",
            ["optimize m.onnx --cuda-arch 90 --no-check --skip Conv --skip Clip --skip n"],
            marks=pytest.mark.skipif(not onnxfuse.can_fuse("cuda"), reason="needs NVRTC"),
        ),
        ("explain", ["explain m.onnx --source 0 --device cpu"]),
        ("bench", ["bench m.onnx --device cpu"]),
        ("build and unfuse", ["build out.onnx", "unfuse out.onnx"]),
    ],
)
def test_page_has_the_keys_and_types_that_are_printed(section, lines, tmp_path, monkeypatch, brief_timing):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    onnxfuse.optimize(MODEL, "out.onnx", device="cpu", check=False)
    # One group is undone and one stays, so that no list is empty.
    duels = {"Neg": Duel(1, 2, 0.4, 0.5, 0.6, 9)}
    monkeypatch.setattr(
        measure, "time_alone", lambda *given: duels.get(given[3].steps[0].op_type, Duel(2, 1, 1.9, 2, 2.1, 9))
    )
    types = {path: kinds for path, kinds, _ in documented(section)}
    printed = [json.loads(CliRunner().invoke(app, [*line.split(), "--json"]).stdout) for line in lines]
    found = {leaf for data in printed for leaf in leaves(data, types)}
    assert {(path, kind) for path, kind in found if kind not in types.get(path, ())} == set()
    assert {path for path, _, sometimes in documented(section) if not sometimes} <= {
        path for path, _ in found
    }
