"""Runs a kernel on sample inputs, in every way that this machine can, and judges its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onnxfuse.checking import samples
from onnxfuse.checking.bounds import Bounded, InvalidInputs, distance
from onnxfuse.checking.expected import expected
from onnxfuse.customops.library import Library
from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import Array
from onnxfuse.kernels.schedule import Kernel

# One way of running the kernel.
type Runner = Callable[[Sequence[Array]], list[Array]]


class WrongResult(OnnxfuseError):
    pass


def runners(library: Library, kernel: Kernel, on_gpu: bool = False) -> list[Runner]:
    """With so small a grain, the samples are split into tasks as large inputs would be."""
    ways: list[Runner] = [
        partial(library.run, kernel, isa=isa, grain=10_000) for isa in range(library.best_isa + 1)
    ]
    if on_gpu:
        ways.append(lambda inputs: [array.get() for array in library.run_on_gpu(kernel, inputs)])
    return ways


def check(kernel: Kernel, runners: Sequence[Runner], seed: int = 0) -> int:
    """How many finite elements were compared. Raises WrongResult at the first that is wrong."""
    rng = np.random.default_rng(seed)
    compared = 0
    for example in samples.examples(kernel, rng):
        for tame in (False, True):
            inputs = samples.arrays(kernel, example, rng, tame)
            try:
                wanted = expected(kernel.body, inputs)
            except InvalidInputs:
                continue
            for run in runners:
                compared += sum(compare(*pair) for pair in zip(run(inputs), wanted, strict=True))
    return compared


def compare(actual: Array, wanted: Bounded) -> int:
    if (actual.shape, actual.dtype) != (wanted.value.shape, wanted.dtype):
        shapes = f"{actual.dtype}{list(actual.shape)} for {wanted.dtype}{list(wanted.value.shape)}"
        raise WrongResult(f"it gave {shapes}")
    values = Bounded.exactly(actual).value
    wrong = distance(values, wanted.value) > wanted.error
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise WrongResult(f"it gave {values[place]} for {wanted.value[place]} in shape {list(actual.shape)}")
    return int(np.count_nonzero(np.isfinite(wanted.value) & np.isfinite(wanted.error)))
