"""Holds many random graphs' kernels against the reference: python -m tools.fuzz [--cuda] COUNT [FIRST_SEED]

One graph in eight is elementwise, and the others mix in reductions and movement. Batches take turns among
the instruction sets. A failure is shrunk and printed.
"""

import argparse
import faulthandler
import itertools
import sys

import onnx

from onnxfuse.checking.check import WrongResult, check, runners
from onnxfuse.customops import gpu, nvrtc
from onnxfuse.customops.library import KernelError
from onnxfuse.errors import Unsupported
from tests.support.cuda import standin
from tests.support.mixed_graphs import mixed_graph, shrunk
from tests.support.models import kernel_of
from tests.support.random_graphs import random_graph
from tests.support.running import library_of, runnable_isas

BATCH = 50


def graph(seed):
    return mixed_graph(seed) if seed % 8 else random_graph(seed)


def built(kernels, way):
    """`way` is an instruction set's number, or a CUDA target. No other code is compiled."""
    on_cuda = isinstance(way, nvrtc.Target)
    return library_of(kernels, [way], ()) if on_cuda else library_of(kernels, (), [way])


def compared(kernel, library, way, seed):
    return check(kernel, [runners(library, kernel, library.has_cuda)[-1 if library.has_cuda else way]], seed)


def report(seed, error, way):
    def fails(model):
        try:
            kernel = kernel_of(model)
            onnx.shape_inference.infer_shapes(model, check_type=True)
            compared(kernel, built([kernel], way), way, seed)
        except (WrongResult, KernelError):
            return True
        except Exception:  # it is no longer a valid graph
            return False

    print(f"seed {seed}: {error}\n{onnx.printer.to_text(shrunk(graph(seed), fails).graph)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument(
        "--cuda", action="store_true", help="run the CUDA kernels, on the stand-in if there is no GPU"
    )
    arguments = parser.parse_args()
    faulthandler.enable()
    if arguments.cuda and not gpu.is_usable():
        standin.install()
    ways = itertools.cycle([nvrtc.Target(gpu.architecture())] if arguments.cuda else runnable_isas())
    failed = refused = uncompared = 0
    seeds = range(arguments.first, arguments.first + arguments.count)
    for start in range(0, len(seeds), BATCH):
        kernels = {}
        for seed in seeds[start : start + BATCH]:
            try:
                kernels[seed] = kernel_of(graph(seed))
            except Unsupported as reason:
                refused += 1
                print(f"seed {seed} is refused: {reason}", flush=True)
        library = built(kernels.values(), way := next(ways))
        for seed, kernel in kernels.items():
            try:
                uncompared += not compared(kernel, library, way, seed)
            except (WrongResult, KernelError) as error:
                failed += 1
                report(seed, error, way)
    print(f"{len(seeds)} graphs: {failed} failed, {refused} refused, {uncompared} not compared")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
