"""The CPU's special ways to move elements: channels that take turns, and stores that go past the caches."""

from functools import partial

import numpy as np
import pytest

from onnxfuse.checking.check import compare
from onnxfuse.checking.expected import expected
from onnxfuse.customops.toolchain import host
from onnxfuse.kernels.cpu.source import cpu_source
from tests.support.harness import cpu_harness
from tests.support.models import kernel_of, normal, parse
from tests.support.running import library_of, runnable_isas

PAGE = 4096


def reversing(dtype, period):
    names = [f"c{k}" for k in range(period)]
    return kernel_of(f"""({dtype}[N,{period}] x) => ({dtype}[N,{period}] y) {{
        {", ".join(names)} = Split<axis = 1, num_outputs = {period}>(x)  y = Concat<axis = 1>({", ".join(names[::-1])}) }}""")


def test_channels_are_shuffled_in_registers_and_touch_nothing_past_a_tensor(tmp_path):
    cases = [("uint8", 3), ("uint8", 4), ("int16", 2), ("int32", 3), ("int32", 4), ("int64", 3)]
    kernels = [reversing(*case) for case in cases]
    with cpu_harness(kernels, host(), tmp_path, runnable_isas()) as run:
        for kernel, (dtype, period) in zip(kernels, cases, strict=True):
            assert "of_load_channel" in cpu_source(kernel) and "of_store_part" in cpu_source(kernel)
            for rows in [*range(70), 129, 5001]:
                x = np.arange(rows * period).astype(dtype).reshape(rows, period)
                for isa in runnable_isas():
                    np.testing.assert_array_equal(run(kernel, [x], isa)[0], x[:, ::-1])


def test_operand_that_is_not_the_expected_channel_is_still_read_rightly():
    kernel = kernel_of(
        parse(
            """(float[N,3] x) => (float[N,1] y) {
                a = Slice(x, zero, one, one)  b = Slice(x, minus_one, end, one)  y = Sub(a, b) }""",
            **{name: np.array([k]) for name, k in {"zero": 0, "one": 1, "minus_one": -1, "end": 99}.items()},
        )
    )
    assert "of_load_channel" in cpu_source(kernel)
    for x in map(partial(normal, 100), [3, 1, 2, 4, 7]):
        np.testing.assert_array_equal(library_of([kernel]).run(kernel, [x])[0], x[:, :1] - x[:, -1:])


def test_widest_vectors_take_rows_of_every_length(tmp_path):
    graphs = [
        "(float[N3,N512] x) => (float[] y) { s = Softmax(x)  y = Gelu(s) }",
        "(float[N512,2] x) => (float[] y) { a, b = Split<axis = 1, num_outputs = 2>(x)  g = Gelu(a)  y = Concat<axis = 1>(b, g) }",
    ]
    kernels = list(map(kernel_of, graphs))
    assert all("OF_LONG_CHAINS" in cpu_source(kernel) for kernel in kernels)
    with cpu_harness(kernels, host(), tmp_path, runnable_isas()[-2:]) as run:
        for n in [*range(1, 131), *range(1024, 1088, 7)]:
            for kernel, x in zip(kernels, [normal(3, n), normal(n, 2)], strict=True):
                (wanted,) = expected(kernel.body, [x])
                assert all(
                    compare(run(kernel, [x], isa)[0], wanted) == x.size for isa in runnable_isas()[-2:]
                )


def moved(array, place):
    """A copy that starts at this place within a page."""
    room = np.empty(array.nbytes + PAGE, np.uint8)
    copy = room[(place - room.ctypes.data) % PAGE :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


@pytest.mark.parametrize("shape", [(1, 5_000_003), (1601, 3001), (50_001, 96)])
@pytest.mark.parametrize("leads", [(0, 0), (48, 48), (-48, -48), (48, -48)])
def test_results_larger_than_the_cache_are_right_wherever_they_lie(leads, shape):
    kernel = kernel_of(
        "(float[N,M] a, float[N,M] b, float[M] c) => (float[N,M] y) { d = Sub(a, b)  y = Add(d, c) }"
    )
    library, a, b, c = library_of([kernel]), normal(*shape), normal(*shape, seed=1), normal(shape[1])
    place = library.run(kernel, [a, b, c])[0].ctypes.data
    inputs = [moved(a, place - leads[0]), moved(b, place - leads[1]), c]
    # On Skylake, only the AVX2 code streams.
    for isa in runnable_isas()[-2:]:
        assert np.array_equal(library.run(kernel, inputs, isa)[0], a - b + c)
