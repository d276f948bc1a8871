"""Kernels at sizes that the check's small samples do not reach: each is planned for one, and run at others too."""

import numpy as np

from onnxfuse.checking.check import compare
from onnxfuse.checking.expected import expected
from tests.support.models import kernel_of, normal, parse

AXES = {"first": np.array([0]), "second": np.array([1]), "last": np.array([-1]), "outer": np.array([0, 2])}
AXES["two_groups"] = np.array([0, 2, -1])
CENTRED = "m = ReduceMean(x, {0})  d = Sub(x, m)  e = Exp(d)  s = ReduceMax(e, {0})  y = Div(e, s)"
# The nodes, and the shapes of x. The first is the one that the kernel is planned for.
# No two cases may have the same body, since a library has one kernel for each.
CASES = {
    "rows": (
        CENTRED.format("last"),
        [(70, 128), (3, 9001), (1, 300_001), (900, 3), (300, 13), (5, 1), (40, 1500), (2, 20_000)],
    ),
    "columns": (
        CENTRED.format("first"),
        [(200, 80), (20_001, 3), (3, 5000), (700, 33), (900, 131), (40_000, 1), (1, 70)],
    ),
    "middle": (CENTRED.format("second"), [(3, 50, 70), (2, 3000, 9), (200, 2, 3), (3, 600, 1)]),
    "two apart": (
        CENTRED.format("outer"),
        [(4, 6, 100), (300, 2, 5), (3, 1, 20_000), (50, 40, 1), (32, 96, 14), (128, 28, 8)],
    ),
    "short rows": (
        CENTRED.format("last").replace("ReduceMax", "ReduceSum"),
        [(900, 3), (20_001, 10), (901, 6), (17, 2), (3, 3), (40, 70), (300, 1)],
    ),
    "short columns": (
        CENTRED.format("second").replace("ReduceMax", "ReduceSum"),
        [(3, 700, 3), (1, 30_000, 2), (40, 16, 15), (2, 3, 90)],
    ),
    "few rows": (
        CENTRED.format("second").replace("ReduceMax", "ReduceL1"),
        [(9, 3, 70), (100, 2, 300), (2, 9, 5000), (5, 65, 33)],
    ),
    "deep": (
        "t = Transpose<perm = [0, 2, 1, 3]>(x)  m = ReduceMax(t, last)  y = Sub(t, m)",
        [(3, 5, 7, 40), (70, 3, 9, 33), (2, 300, 2, 64)],
    ),
    "heads": (
        "n = Neg(x)  y = Transpose<perm = [0, 2, 1, 3]>(n)",
        [(2, 70, 8, 32), (1, 301, 5, 67), (3, 9, 40, 64)],
    ),
    "long sum": ("y = ReduceSum(x, last)", [(2, 200_003), (5000, 2), (5000, 4), (3000, 7), (2, 0)]),
    "tall sum": ("y = ReduceL1(x, first)", [(3001, 70), (50_000, 2), (0, 40), (2, 9000)]),
    "all": ("y = ReduceMin(x)", [(400, 501), (1, 1)]),
    "transpose": (
        "t = Transpose(x)  y = Neg(t)",
        [(130, 77), (3, 3000), (3000, 2), (9, 9), (600, 300), (1, 50)],
    ),
    "both orders": (
        "y = Transpose<perm = [2, 0, 1]>(x)  z = Abs(x)",
        [(5, 30, 70), (40, 40, 3), (2, 3, 900)],
    ),
    "across a norm": ("t = Transpose(x)  s = Softmax(t)  y = Transpose(s)", [(190, 80), (30, 700), (3, 2)]),
    "interleaved": (
        "a, b, c = Split<axis = 2, num_outputs = 3>(x)  s = Add(a, b)  d = Sub(s, c)  y = Concat<axis = 2>(s, d, c)",
        [(40, 70, 3), (1, 9001, 3), (3, 5, 3), (30, 20, 6)],
    ),
    "twins": (
        "a, b = Split<axis = 1, num_outputs = 2>(x)  e = Exp(a)  s = Add(e, b)  d = Sub(e, b)  y = Concat<axis = 1>(s, d)",
        [(900, 4), (3000, 2), (50, 70), (700, 14)],
    ),
    "best": (
        "a = ArgMax<axis = 1>(x)  b = ArgMin<axis = 1, select_last_index = 1>(x)  c = Sub(a, b)  y = Cast<to = 1>(c)",
        [(70, 128), (2, 90_001), (900, 3), (5, 1)],
    ),
    "groups": (
        "g = Reshape(x, two_groups)  m = ReduceMean(g, last)  d = Sub(g, m)  s = Shape(x)  b = Reshape(d, s)  y = Mul(b, x)",
        [(3, 6, 50), (1, 2, 9000), (2, 3, 50), (4, 10, 1)],
    ),
    "merged": (
        "t = Transpose<perm = [0, 2, 1]>(x)  a = Flatten(t)  b = Flatten(x)  y = Sub(a, b)",
        [(3, 40, 50), (2, 3, 9000), (5, 700, 2), (4, 1, 7)],
    ),
    "doubled": ("n = Neg(x)  y = Concat<axis = 1>(n, x, n)", [(50, 64), (2000, 2), (3, 4001)]),
}


def kernel_for(name):
    nodes, (planned, *_) = CASES[name]
    outputs = "float[] y, float[] z" if " z = " in nodes else "float[] y"
    return kernel_of(
        parse(f"(float[{','.join(f'N{n}' for n in planned)}] x) => ({outputs}) {{ {nodes} }}", **AXES)
    )


def assert_right_at_every_shape(name, kernel, runners):
    for shape in CASES[name][1]:
        x = normal(*shape)
        wanted = expected(kernel.body, [x])
        for run in runners:
            assert sum(compare(*pair) for pair in zip(run([x]), wanted, strict=True)) == sum(
                y.value.size for y in wanted
            )
