"""Holds the cost model against measurements: python -m tools.costs [NAME]...

Each case is a lone node or a short chain, where the choice is close. It is timed as a group either way.
"""

import sys

import numpy as np
import onnxruntime

from onnxfuse.timing import duel
from tests.support.models import grouped_ops, parse, rewritten
from tests.support.running import library_for
from tools import sessions

# Past these speed-ups, a choice is wrong.
SLOWER, MISSED = 0.9, 2.0
CONSTANTS = {
    **{
        name: np.array([value])
        for name, value in {"last": -1, "zero": 0, "one": 1, "two": 2, "end": 2**40}.items()
    },
    "border": np.array([0, 0, 1, 1] * 2),
    "twice": np.float32([1, 1, 2, 2]),
    "repeats": np.array([2, 3]),
    "wider": np.array([1, 4, 1]),
}
MATRIX, IMAGE = "float[A,B] x", "float[1,A,B,B] x"
MATRICES = "1x8 100000x3 20000x16 1024x384 4x50257 4096x2048"
NEAREST = 'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
# The inputs, the nodes, and the sizes of A, B and so on.
CASES = {
    "add": (f"{MATRIX}, float[A,B] w", "y = Add(x, w)", MATRICES),
    "bias": (f"{MATRIX}, float[B] w", "y = Add(x, w)", MATRICES),
    "scale rows": (f"{MATRIX}, float[A,1] w", "y = Mul(x, w)", MATRICES),
    "chain": (f"{MATRIX}, float[B] w", "a = Mul(x, w)  y = Relu(a)", MATRICES),
    **{
        op: (MATRIX, f"y = {op}(x)", "1x8 1024x384")
        for op in ("LeakyRelu", "Sigmoid", "Tanh", "Exp", "Gelu", "Sin", "HardSwish")
    },
    "where": (f"{MATRIX}, bool[A,B] c", "y = Where(c, x, x)", "1x8 1024x384"),
    "softmax": (MATRIX, "y = Softmax(x)", f"{MATRICES} 8000x32 12288x128"),
    "outer softmax": ("float[A,B,C] x", "y = Softmax<axis = 1>(x)", "1x21x65536 8x1000x49 4x16x8400"),
    "layer norm": (f"{MATRIX}, float[B] g", "y = LayerNormalization(x, g, g)", MATRICES),
    "skip norm": (
        "float[1,A,B] x, float[1,A,B] s, float[B] g",
        "a = Add(x, s)  y = LayerNormalization(a, g, g)",
        MATRICES,
    ),
    "instance norm": ("float[1,A,B] x, float[A] g", "y = InstanceNormalization(x, g, g)", "32x40960 512x100"),
    "row sums": (MATRIX, "y = ReduceSum(x, last)", MATRICES),
    "column sums": (MATRIX, "y = ReduceSum(x, zero)", MATRICES),
    "best": (
        f"{MATRIX}, float[B] w",
        "a = Add(x, w)  i = ArgMax<axis = 1>(a)  y = Cast<to = 1>(i)",
        MATRICES,
    ),
    "pool": (IMAGE, "y = GlobalAveragePool(x)", "2048x7 64x112"),
    "transpose": (MATRIX, "y = Transpose(x)", f"{MATRICES} 3x100000"),
    "heads": (
        "float[A,B,C,D] x",
        "y = Transpose<perm = [0, 2, 1, 3]>(x)",
        "8x128x12x32 1x4096x16x64 4x500x8x4",
    ),
    "concat": (f"{MATRIX}, float[A,B] w", "y = Concat<axis = 1>(x, w)", MATRICES),
    "slice": (MATRIX, "y = Slice(x, one, end, one)", MATRICES),
    "every other": (MATRIX, "y = Slice(x, zero, end, one, two)", "1024x384"),
    "pad": (IMAGE, "y = Pad(x, border)", "64x56 512x7"),
    "resize": (IMAGE, f'y = Resize<{NEAREST}>(x, "", twice)', "64x80 256x10"),
    "shuffle": (IMAGE, 'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', "64x80"),
    "tile": (MATRIX, "y = Tile(x, repeats)", "256x256 10000x3"),
    "expand": ("float[A,1,B] x", "y = Expand(x, wider)", "256x256 10000x3"),
    "pick": (f"{MATRIX}, int64[C] i", "y = Gather<axis = 1>(x, i)", "8x8x3 300x3000x200"),
    "middle sums": ("float[A,B,C] x", "y = ReduceSum(x, one)", "1x256x1000 10x4096x5 900x28x20 64x128x384"),
    "embed": (f"{MATRIX}, int64[C] i", "y = Gather(x, i)", "30000x384x1024 1000x4x100000"),
}


def feeds_for(model, sizes):
    dims, rng = dict(zip("ABCD", map(int, sizes.split("x")), strict=False)), np.random.default_rng(0)
    feeds = {}
    for value in model.graph.input:
        shape = [dim.dim_value or dims[dim.dim_param] for dim in value.type.tensor_type.shape.dim]
        numbers = rng.random(shape, np.float32)
        feeds[value.name] = {"i": np.int64(numbers * dims["A"]), "c": numbers < 0.5}.get(value.name, numbers)
    return feeds


def speedup(model, fused, feeds):
    options = sessions.pooled(library_for(fused).path)
    after = onnxruntime.InferenceSession(fused.SerializeToString(), options)
    before = onnxruntime.InferenceSession(model.SerializeToString(), sessions.pooled())
    return duel(lambda: before.run(None, feeds), lambda: after.run(None, feeds), 0.15, 11).speedup


def measure(model, feeds):
    """The speed-up as a group, and whether the cost model makes one."""
    samples = {name: array.shape for name, array in feeds.items()}
    forced, _ = rewritten(model, fuse_all=True, samples=samples)
    return speedup(model, forced, feeds), bool(grouped_ops(model, samples=samples))


def main(names):
    print("Speed-ups as a group. Those in brackets are not made; ! marks a wrong choice.\n")
    outcomes = []
    for name in names or CASES:
        inputs, nodes, all_sizes = CASES[name]
        model, cells = parse(f"({inputs}) => (float[] y) {{ {nodes} }}", **CONSTANTS), []
        for sizes in all_sizes.split():
            gain, is_made = measure(model, feeds_for(model, sizes))
            outcomes.append(
                "slower" if is_made and gain < SLOWER else "missed" if not is_made and gain > MISSED else ""
            )
            cells.append(f"{sizes} {f'{gain:.2f}' if is_made else f'({gain:.2f})'}{'!' * bool(outcomes[-1])}")
        print(f"{name}: {', '.join(cells)}", flush=True)
    slower, missed = map(outcomes.count, ["slower", "missed"])
    print(f"\nOf {len(outcomes)} choices, {slower} are slower and {missed} missed.")


if __name__ == "__main__":
    main(sys.argv[1:])
