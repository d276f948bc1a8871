"""Holds many random graphs' kernels against the reference: python -m tools.fuzz COUNT [FIRST_SEED]"""

import sys

import onnx

from onnxfuse.checking.check import check, runners
from onnxfuse.errors import OnnxfuseError
from tests.support.models import kernel_of
from tests.support.random_graphs import random_graph
from tests.support.running import library_of

BATCH = 25


def main(count, first=0):
    failed = uncompared = 0
    for start in range(first, first + count, BATCH):
        seeds = range(start, min(start + BATCH, first + count))
        kernels = [kernel_of(random_graph(seed)) for seed in seeds]
        library = library_of(kernels)
        for seed, kernel in zip(seeds, kernels, strict=True):
            try:
                uncompared += not check(kernel, runners(library, kernel), seed)
            except OnnxfuseError as error:
                failed += 1
                print(f"seed {seed}: {error}\n{onnx.printer.to_text(random_graph(seed).graph)}", flush=True)
    print(f"{count} graphs: {failed} failed, {uncompared} not compared")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
